"""`sandbox init`."""

from pathlib import Path
from typing import Annotated

from ... import RequestError, manage
from ..endings import complain
from ..options import WorkspaceOption, option


def init(
    workspace: WorkspaceOption = Path(),
    extends: Annotated[
        str, option("--extends", "PRESET", "The preset to start from, such as claude or codex.")
    ] = "dev",
    output: Annotated[Path | None, option("--output", "FILE", "Also write it to this new file.")] = None,
) -> None:
    """Look at the project, and print a policy for it. Nothing uses it until you name it with --policy."""
    text = manage.suggest_policy(workspace, extends, on_notice=complain)
    if output:
        try:
            with open(output, "x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise RequestError(
                f"Cannot write {output}: {error.strerror}. Name a new file in a folder that exists."
            ) from None
        complain(f"Wrote {output}.")
    print(text, end="")
