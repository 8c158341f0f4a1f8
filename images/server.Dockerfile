# `sandbox serve`, for Docker and for Kubernetes. Build it from the repository's root.
# BASE is any Debian or Ubuntu image whose Python is 3.11 or later. Private CA certificates and pip settings go in it.
ARG BASE=python:3.13-slim
FROM ${BASE}

# The server runs git to take commits out of a sandbox's own repository.
RUN { python3 -m ensurepip --version && git --version; } 2>/dev/null || { \
        packages="ca-certificates git"; \
        python3 -m ensurepip --version 2>/dev/null || packages="$packages python3-venv"; \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $packages \
        && rm -rf /var/lib/apt/lists/*; }

COPY . /usr/src/sandbox
RUN python3 -m venv /opt/sandbox \
    && /opt/sandbox/bin/pip install --no-cache-dir "/usr/src/sandbox[server,postgres,kubernetes,otel]"

ENV PATH=/opt/sandbox/bin:$PATH \
    LANG=C.UTF-8 \
    SANDBOX_STATE_DIR=/var/lib/sandbox \
    SANDBOX_SERVER_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["sandbox"]
CMD ["serve"]
