# The image that commands run in when a policy names none. BASE is any Debian or Ubuntu image.
ARG BASE=python:3.13-slim
FROM ${BASE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates curl file git jq less openssh-client patch procps ripgrep unzip xz-utils \
        $(test -x /usr/local/bin/python3 || echo python3 python3-dev python3-pip python3-venv python-is-python3) \
    && rm -rf /var/lib/apt/lists/*

ENV LANG=C.UTF-8
