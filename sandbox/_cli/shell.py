"""`sandbox shell`."""

import typer

from .. import Sandbox
from .choices import SANDBOX, Choices, opened
from .held import told_and_asked
from .interrupting import run_interruptibly
from .lending import converse, require_terminal
from .options import UserOption, takes
from .terminal import TerminalUI


@takes(*SANDBOX, "name")
def shell(
    chosen: Choices,
    user: UserOption = None,
) -> None:
    """Open an interactive shell under the policy, to see what the agent sees."""
    boxes: list[Sandbox] = []

    async def work() -> int:
        require_terminal("`sandbox shell` needs a terminal. In a script, use `sandbox run`.")
        box = chosen.sandbox("sandbox shell", sets_env=True)
        box.set_ui(TerminalUI.if_present())
        async with opened(box, chosen):
            boxes.append(box)
            if chosen.joined:
                box.set_env(chosen.variables())
            return await converse(box, None, {"PS1": r"(sandbox) \w \$ "}, user)

    with told_and_asked(chosen, boxes, is_screen_lent=True):
        code = run_interruptibly(work)
    raise typer.Exit(code)
