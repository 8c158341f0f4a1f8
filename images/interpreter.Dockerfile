# A Jupyter kernel for `run_code` of E2B's code interpreter. Build it from the repository's root.
# BASE is any Debian or Ubuntu image with Python 3.11 or later.
ARG BASE=python:3.13-slim
FROM ${BASE}

RUN python3 -m pip --version || { \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-pip python-is-python3 \
        && rm -rf /var/lib/apt/lists/*; }

# One Python for commands and for cells, so that a cell can import what a command has installed.
ENV LANG=C.UTF-8 PIP_BREAK_SYSTEM_PACKAGES=1 MPLCONFIGDIR=/tmp/matplotlib IPYTHONDIR=/tmp/ipython
RUN python3 -m pip install --no-cache-dir ipykernel matplotlib pandas

COPY images/interpreter.py /usr/local/bin/sandbox-interpreter
RUN chmod 755 /usr/local/bin/sandbox-interpreter
