# `docker compose up --wait` starts the server. docs/deployment.md explains the settings.
name: sandbox

services:
  server:
    build:
      context: .
      dockerfile: images/server.Dockerfile
      network: ${SANDBOX_BUILD_NETWORK:-default}
      args:
        BASE: ${SANDBOX_BASE_IMAGE:-python:3.13-slim}
    environment:
      SANDBOX_SERVER_FIRST_TOKEN: /var/lib/sandbox/first-token
      SANDBOX_SERVER_WORKSPACES: &workspaces ${SANDBOX_SERVER_WORKSPACES:-/var/lib/workspace-sandbox/workspaces}
      # Passed on if they are set.
      SANDBOX_SERVER_POLICY:
      SANDBOX_SERVER_IMAGE:
      SANDBOX_SERVER_LIMIT:
      SANDBOX_BASE_IMAGE:
      SANDBOX_BUILD_NETWORK:
    ports:
      - 127.0.0.1:${SANDBOX_SERVER_PORT:-8000}:8000
    volumes:
      # Whoever holds this socket is root on the engine's machine. No sandbox gets it.
      - type: bind
        source: ${DOCKER_SOCKET:-/var/run/docker.sock}
        target: /var/run/docker.sock
      # The same path on both sides, since it is the engine that mounts each workspace into its sandbox.
      - type: bind
        source: *workspaces
        target: *workspaces
        bind:
          create_host_path: true
      - state:/var/lib/sandbox
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]  # to work on files that belong to the sandboxes' user
    security_opt: [no-new-privileges:true]
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/readyz')"]
      interval: 5s
      timeout: 5s
      start_period: 15m  # the first start builds the sandboxes' image
    stop_grace_period: 60s
    restart: unless-stopped

volumes:
  state:
