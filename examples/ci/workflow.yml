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
      - name: Fetch the action, from this project's repository or your fork
        uses: actions/checkout@v4
        with:
          repository: ${{ vars.SANDBOX_REPOSITORY }}
          path: sandbox
          persist-credentials: false

      - name: Install dependencies through the allow-list
        uses: ./sandbox
        with:
          workspace: code
          policy: trusted/ci/install.toml
          command: python3 -m pip install --target .deps -r requirements.txt
      - name: Test with no network
        id: test
        uses: ./sandbox
        with:
          workspace: code
          policy: trusted/ci/test.toml
          command: mkdir -p out && python3 -m unittest 2>out/tests.log
          results: out

      - if: always() && steps.test.outputs.results
        uses: actions/upload-artifact@v4
        with:
          path: ${{ steps.test.outputs.results }}
      - name: Keep the audit log's final hash in the job's log
        if: always()
        run: '"$RUNNER_TEMP/sandbox-action/bin/sandbox" audit verify ~/sandbox-audit.jsonl'
