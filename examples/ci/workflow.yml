# Copy this file to .github/workflows/, and the two policies beside it to ci/.
name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false   # or the job's token would be in the workspace
      - run: pipx install "git+${{ vars.SANDBOX_REPOSITORY }}" # the URL of this project's repository, or of your fork
      - name: Install dependencies through the allow-list
        run: sandbox run --policy ci/install.toml -- python3 -m pip install --target .deps -r requirements.txt
      - name: Test with no network
        run: sandbox run --policy ci/test.toml -- python3 -m unittest
      - name: Keep the audit log's final hash in the job's log
        if: always()
        run: sandbox audit verify ~/sandbox-audit.jsonl
