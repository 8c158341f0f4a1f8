# `docker compose up --wait` starts the server. docs/deployment.md explains the settings and the replicas.
name: sandbox

x-build: &build
  context: .
  network: ${SANDBOX_BUILD_NETWORK:-default}
  args:
    BASE: ${SANDBOX_BASE_IMAGE:-python:3.13-slim}

x-environment: &environment
  SANDBOX_SERVER_FIRST_TOKEN: /var/lib/sandbox/first-token
  SANDBOX_SERVER_WORKSPACES: &workspaces ${SANDBOX_SERVER_WORKSPACES:-/var/lib/workspace-sandbox/workspaces}
  SANDBOX_SERVER_POLICY: ${SANDBOX_SERVER_POLICY:-hosted untrusted base=e2b code-interpreter-v1=e2b-interpreter}
  SANDBOX_SERVER_PORT_DOMAIN: ${SANDBOX_SERVER_PORT_DOMAIN:-localhost:${SANDBOX_SERVER_PORT:-8000}}
  # Passed on if they are set.
  SANDBOX_SERVER_IMAGE:
  SANDBOX_SERVER_LIMIT:
  SANDBOX_SERVER_ALLOW:
  SANDBOX_SERVER_POOL:
  SANDBOX_BASE_IMAGE:
  SANDBOX_BUILD_NETWORK:
  SANDBOX_INTERPRETER_EXTRAS:

x-server: &server
  build:
    <<: *build
    dockerfile: images/server.Dockerfile
  environment: *environment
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
    - database-socket:/run/postgresql
  depends_on:
    interpreter: { condition: service_completed_successfully }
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

x-replica: &replica
  <<: *server
  profiles: [replicas]
  environment:
    <<: *environment
    SANDBOX_SERVER_DATABASE: postgresql://postgres@/postgres?host=/run/postgresql
  depends_on:
    interpreter: { condition: service_completed_successfully }
    database: { condition: service_healthy }

services:
  server: *server

  # Only builds the image in which E2B's `run_code` works.
  interpreter:
    build:
      <<: *build
      dockerfile: images/interpreter.Dockerfile
      args:
        BASE: ${SANDBOX_BASE_IMAGE:-python:3.13-slim}
        EXTRAS: ${SANDBOX_INTERPRETER_EXTRAS:-yes}
    image: workspace-sandbox-interpreter
    pull_policy: build
    command: ["true"]
    network_mode: none

  replica-1: *replica

  replica-2:
    <<: *replica
    ports:
      - 127.0.0.1:${SANDBOX_SERVER_SECOND_PORT:-8001}:8000

  # It has no network and no password: only who mounts its socket can reach it.
  database:
    profiles: [replicas]
    image: ${SANDBOX_DATABASE_IMAGE:-postgres:17}
    environment:
      POSTGRES_HOST_AUTH_METHOD: trust
    network_mode: none
    volumes:
      - database:/var/lib/postgresql/data
      - database-socket:/var/run/postgresql
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1]  # its socket answers while it is still being set up
      interval: 1s
      start_period: 1m
    restart: unless-stopped

volumes:
  state:
  database:
  database-socket:
