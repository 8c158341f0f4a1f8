# Copy this file to .github/workflows/, and the two policies beside it to ci/.
# A pull request can change this file too, so have its changes reviewed (CODEOWNERS), or require it by a ruleset.
name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - name: Take the policies from the default branch, so that the code under test cannot choose its own
        uses: actions/checkout@v4
        with:
          ref: ${{ github.event.repository.default_branch }}
          path: trusted
          sparse-checkout: ci
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          path: code
          persist-credentials: false   # or the job's token would be in the workspace
      - run: pipx install "git+${{ vars.SANDBOX_REPOSITORY }}" # the URL of this project's repository, or of your fork
      - name: Install dependencies through the allow-list
        run: sandbox run -w code --policy trusted/ci/install.toml -- python3 -m pip install --target .deps -r requirements.txt
      - name: Test with no network
        run: sandbox run -w code --policy trusted/ci/test.toml -- python3 -m unittest
      - name: Keep the audit log's final hash in the job's log
        if: always()
        run: sandbox audit verify ~/sandbox-audit.jsonl
