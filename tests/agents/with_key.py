"""Claude Code on a terminal, for a person who has exported a key. Prints the keys that the model's server saw."""

import json
import os
import sys
from pathlib import Path

from day import Agent, sign_in
from drive import KEY, start_model

from tests import support
from tests.cli.terminals import host_shell


def main(workspace):
    model, environment = start_model("claude", workspace)  # It refuses to run where there is a route out.
    home = Path.home()
    sign_in(home)
    (home / ".claude/.credentials.json").unlink()
    trusting = f'[filesystem.setup.settings.".claude.json".fixed.projects."{workspace}"]\nhasTrustDialogAccepted = true'
    support.write_files(home, {"policy.toml": f'version = 1\nextends = "claude"\n{trusting}\n'})
    os.environ.clear()
    os.environ.update(environment, TERM="xterm-256color")
    with host_shell(Path(workspace)) as terminal:
        agent = Agent(terminal, model)
        agent.start(home / "policy.toml")
        agent.ask("GREET", "WELCOME")
    print(json.dumps({"keys": sorted(model.keys), "key": KEY}))


if __name__ == "__main__":
    main(*sys.argv[1:])
