"""Draws the picture of docs/agent.md from what two real terminals show. A shell script stands in for the agent.

    sudo .venv/bin/python scripts/draw_terminals.py >docs/terminals.svg

It needs npm, and root for the namespaces in which it has a registry of its own and no route out.
"""

import html
import os
import re
import sys
import tempfile
import textwrap
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(REPOSITORY), str(REPOSITORY / "tests/agents")]

from tests import support  # noqa: E402
from tests.agents import day  # noqa: E402
from tests.cli.terminals import PROMPT, host_shell  # noqa: E402
from tests.guardrails import openssh  # noqa: E402

STAND_IN = f"""#!/bin/sh
until {day.INSTALL} >/tmp/log 2>&1; do
  printf 'I cannot reach registry.test. Would you allow it?\\n> '
  read answer
done
echo "Installed greeter. Starting it on port 3000."
exec node node_modules/greeter
"""
POLICY = f'version = 1\nextends = "agent"\nnetwork = ["{day.REGISTRY_ADDRESS}/32"]\n'
NOTIFICATION = re.compile(r"\x1b\]9;(.*?)\x1b\\\a")
ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b[ -/]*[0-~]|[\r\a\x0f]")

COLUMNS = 90
LINE_HEIGHT = 18
MARGIN = 14
WIDTH = 740
# Each terminal has a background of its own, so the picture reads the same on a light page and on a dark one.
STYLE = """
text { font: 13px ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace; fill: #d5dae1; white-space: pre }
rect { fill: #1b2028; stroke: #6e7781 }
.title { fill: #9aa4b0 }
.typed { fill: #8fdc9b; font-weight: bold }
.notification { fill: #f2cc60 }
"""


def prepare(folder):
    """Returns the project. The environment is replaced, so that nothing of this machine's shows."""
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1
    openssh.run("ip", "link", "set", "lo", "up")
    day.name_the_servers(folder)
    day.start_registry(folder / "registry")
    # The shell's prompt shows the project's path, so it gets a plain one, which only this mount namespace has.
    openssh.run("mount", "-t", "tmpfs", "none", "/srv")
    project = Path("/srv/app")
    support.write_files(project, {"package.json": "{}"})
    support.write_files(folder, {"home/policy.toml": POLICY, "agent/bin/my-agent": STAND_IN})
    (folder / "agent/bin/my-agent").chmod(0o755)
    path = f"{Path(sys.executable).parent}:{folder}/agent/bin:{os.environ['PATH']}"
    os.environ.clear()
    os.environ.update(PATH=path, HOME=f"{folder}/home", SANDBOX_STATE_DIR=f"{folder}/state", TERM="dumb")
    return support.repository(project)


def record(project):
    """Returns what each terminal has shown."""
    with host_shell(project) as first, host_shell(project) as second:
        shown = {first: "$ ", second: "$ "}

        def enter(terminal, line, until=PROMPT):
            terminal.type(f"{line}\n")
            shown[terminal] += terminal.expect(until).decode() + until.replace(PROMPT, "$ ")

        enter(first, "sandbox run --name app --policy ~/policy.toml --tty -- my-agent", "\n> ")
        enter(second, "sandbox allow registry.test")
        enter(first, "Done, go on.", "listening")
        enter(second, "sandbox publish 3000")
        enter(second, "curl -w '\\n' http://127.0.0.1:3000")
        enter(second, "sandbox shell --id app", "(sandbox) ")
        enter(second, "ls node_modules", "greeter")
        second.run("exit")
        second.run("sandbox stop")
        first.expect(PROMPT)
        return shown[first], shown[second]


def rows_of(shown):
    """Yields the style and the text of each row. A notification, which a desktop would show, gets rows of its own."""
    text = ESCAPE.sub("", NOTIFICATION.sub(r"[notification] \1\n", shown))
    for line in text.splitlines():
        if line.startswith("[notification]"):
            style = "notification"
        elif line.startswith(("$ ", "> ", "(sandbox) ")):
            style = "typed"
        else:
            style = "output"
        for row in textwrap.wrap(line, COLUMNS, break_on_hyphens=False):
            yield style, row


def draw(terminals):
    elements = []
    top = 1
    for title, shown in terminals.items():
        rows = [("title", title), *rows_of(shown)]
        height = len(rows) * LINE_HEIGHT + MARGIN + 4
        elements.append(f'<rect x="1" y="{top}" width="{WIDTH - 2}" height="{height}" rx="6"/>')
        for number, (style, row) in enumerate(rows, 1):
            baseline = top + 4 + number * LINE_HEIGHT
            elements.append(f'<text x="{MARGIN}" y="{baseline}" class="{style}">{html.escape(row, False)}</text>')
        top += height + MARGIN
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {top - MARGIN + 1}">'
    return "\n".join([start, f"<style>{STYLE}</style>", *elements, "</svg>"])


def main():
    if sys.argv[1:] != ["--in-namespaces"]:
        os.execvp("unshare", ["unshare", "--net", "--mount", sys.executable, __file__, "--in-namespaces"])
    with tempfile.TemporaryDirectory() as folder:
        first, second = record(prepare(Path(folder)))
    picture = draw({"First terminal": first, "Second terminal": second})
    assert folder not in picture and str(REPOSITORY) not in picture, picture
    print(picture)


if __name__ == "__main__":
    main()
