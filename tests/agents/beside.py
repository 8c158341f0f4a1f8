"""Claude Code commits for some seconds, while a person saves protected files and commits. Prints what happened."""

import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from drive import start_model

FILES = (".pre-commit-config.yaml", ".vscode/settings.json")


def keep_committing(seconds):
    """The model's script. Its time counts from the first step, since the agent is slow to start."""
    times = []

    def steps_after(count):
        time.sleep(0.3)
        times.append(time.monotonic())
        name = f"agent-{count}"
        command = f"echo {count} >{name} && git add {name} && git commit -qm {name} {name} && echo committed {name}"
        return [("Bash", {"command": command})] if times[-1] - times[0] < seconds else []

    return steps_after


def save(file, text, chance):
    if chance.random() < 0.5:
        file.write_text(text)
    else:
        file.with_name("saving").write_text(text)
        file.with_name("saving").replace(file)


def work_beside(agent, workspace):
    chance, told = random.Random(0), {"saves": [], "undone": [], "persons": []}
    for number in itertools.takewhile(lambda _: agent.poll() is None, itertools.count()):
        name = f"person-{number}"
        file = Path(workspace, chance.choice(FILES))
        save(file, f"# {name}\n", chance)
        told["saves"].append(name)
        time.sleep(0.5 + chance.random())
        if chance.random() < 0.5:
            committed = subprocess.run(["git", "commit", "-qm", name, file], cwd=workspace, capture_output=True)
            told["persons"] += [name] if committed.returncode == 0 else []
        if file.read_text() != f"# {name}\n":
            told["undone"].append(name)
    return told


def main(workspace, seconds):
    server, environment = start_model("claude", workspace)
    server.steps_after = keep_committing(int(seconds))
    words = ["claude", "--dangerously-skip-permissions", "-p", "Keep committing."]
    limit = str(int(seconds) + 100)
    command = [sys.executable, "-P", "-m", "sandbox", "run", "--policy", "claude", "--timeout", limit, "--", *words]
    with tempfile.TemporaryFile("w+") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        with subprocess.Popen(command, cwd=workspace, env=environment, **streams) as agent:
            told = work_beside(agent, workspace)
        output.seek(0)
        told |= {"code": agent.returncode, "stderr": output.read()}
    told["agents"] = re.findall(r"committed (agent-\d+)", json.dumps(server.results))
    print(json.dumps(told))


if __name__ == "__main__":
    main(*sys.argv[1:])
