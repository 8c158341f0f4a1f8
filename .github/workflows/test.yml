name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Start the test engine, and let bubblewrap make user namespaces
        run: |
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          sudo systemctl stop docker.socket docker.service
          sudo apt-get remove -y docker-ce docker-ce-cli containerd.io
          sudo .ci/rigs/docker-engine up | sed 's/^export //' >>"$GITHUB_ENV"
          echo /usr/libexec/docker/cli-plugins >>"$GITHUB_PATH"
      - run: scripts/test
