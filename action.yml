name: Run in a sandbox
description: Runs a command under a policy that the code under test cannot choose, and copies its results out.

inputs:
  command:
    description: For the shell, in the workspace
    required: true
  policy:
    description: A preset, or a policy file outside the workspace
    default: ci
  workspace:
    description: The checkout under test
    default: .
  results:
    description: Files and folders of the workspace to copy out afterwards, one a line. Links are left out
    default: ""

outputs:
  results:
    description: The folder that holds the copies
    value: ${{ steps.run.outputs.results }}

runs:
  using: composite
  steps:
    - shell: bash
      working-directory: ${{ runner.temp }}
      run: bash "$GITHUB_ACTION_PATH/scripts/action-setup"
    - id: run
      shell: bash
      env:
        COMMAND: ${{ inputs.command }}
        POLICY: ${{ inputs.policy }}
        WORKSPACE: ${{ inputs.workspace }}
        RESULTS: ${{ inputs.results }}
      run: '"$RUNNER_TEMP/sandbox-action/bin/python" -I "$GITHUB_ACTION_PATH/scripts/action.py"'
