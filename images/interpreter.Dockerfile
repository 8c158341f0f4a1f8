# What `run_code` of E2B's code interpreter needs. Build it from the repository's root.
# BASE is any Debian or Ubuntu image with Python 3.11 or later.
ARG BASE=python:3.13-slim
FROM ${BASE}

# With EXTRAS=no the image has Python with pandas and matplotlib, JavaScript, TypeScript and bash, and no more.
ARG EXTRAS=yes

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates curl git iproute2 node-typescript nodejs procps sudo \
        $(python3 -m pip --version >/dev/null 2>&1 || echo python3-pip python-is-python3) \
        $(test "$EXTRAS" = no || echo npm r-cran-irkernel) \
    && rm -rf /var/lib/apt/lists/*

# One Python for commands and for cells, so that a cell can import what a command has installed.
ENV LANG=C.UTF-8 PIP_BREAK_SYSTEM_PACKAGES=1
RUN python3 -m pip install --no-cache-dir ipykernel matplotlib pandas \
    $(test "$EXTRAS" = no || echo aiohttp beautifulsoup4 imageio opencv-python-headless openpyxl plotly pyarrow \
        pytest python-docx requests scikit-image scikit-learn scipy seaborn statsmodels sympy xarray xlrd)
RUN python3 -m pip install --no-cache-dir bash_kernel && python3 -m bash_kernel.install --prefix /usr/local

COPY images/interpreter /usr/local/lib/sandbox-interpreter
RUN chmod -R a+rX /usr/local/lib/sandbox-interpreter \
    && chmod 755 /usr/local/lib/sandbox-interpreter/server.py \
    && ln -s /usr/local/lib/sandbox-interpreter/server.py /usr/local/bin/sandbox-interpreter
