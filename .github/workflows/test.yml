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
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Let ordinary users make user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Take micromamba from its makers' image
        run: docker cp "$(docker create mambaorg/micromamba:2):/bin/micromamba" "$RUNNER_TEMP/micromamba"
      # .ci/run installs and starts all that the tests demand. It needs Debian 12 and root, which this image gives, with
      # a current Node. The engines and private views mount overlays, which cannot lie on the container's own.
      - name: Run all checks
        run: >-
          docker run --rm --init --privileged --cgroupns host --volume /dev:/dev --volume /tmp --volume /var/tmp
          --volume "$PWD:/checkout:ro" --volume "$RUNNER_TEMP/micromamba:/usr/local/bin/micromamba:ro"
          node:22-bookworm bash -ec
          'apt-get update -qq; apt-get install -y -qq python3-venv; cp -r /checkout /src; /src/.ci/run'
