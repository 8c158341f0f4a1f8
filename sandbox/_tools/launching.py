"""How the process for each language's tools is started inside the sandbox. It blocks."""

import base64
import os
from typing import Any, Literal, NamedTuple

from .._backends import kit
from .._base.errors import RequestError
from .._base.places import PACKAGE, state_directory
from .._policy.model import SandboxPolicy
from .._programs.interpreter import INTERPRETER
from .._supervisor import FLAGS
from . import libraries

Language = Literal["Python", "TypeScript"]
NO_RUNTIME = 86  # The exit code of launch.sh if it finds neither Bun nor Node.
# This imports our package by its path, the last argument, since commands cannot list the folder that holds it.
_FIND_PACKAGE = (
    "import sys,importlib.util as u;s=u.spec_from_file_location('sandbox',sys.argv.pop()+'/__init__.py');"
    "sys.modules['sandbox']=m=u.module_from_spec(s);s.loader.exec_module(m);"
)
_JAVASCRIPT = PACKAGE / "_inside/javascript"


class Launch(NamedTuple):
    argv: list[str]
    variables: dict[str, str]  # On top of those that commands have.
    opening: dict[str, Any]  # The arguments of the first request.


def launch_for(language: Language, policy: SandboxPolicy, workdir: str, has_kit: bool | None) -> Launch:
    """Both kinds of process drop the policy's secrets from their environment. A tool gets one by declaring it."""
    if language == "Python":
        return _python(policy, has_kit)
    return _javascript(policy, workdir)


def _javascript(policy: SandboxPolicy, workdir: str) -> Launch:
    # The program travels in variables, since the sandbox may see none of this package's files.
    loader = (_JAVASCRIPT / "loader.js").read_text("utf-8")
    host = (_JAVASCRIPT / "host.js").read_text("utf-8")
    variables = {
        "SANDBOX_PROGRAM": f"(async (meta, native) => {{\n{loader}\n{host}\n}})",
        "SANDBOX_LAUNCH": (_JAVASCRIPT / "launch.sh").read_text("utf-8"),
    }
    argv = ["/bin/sh", "-c", 'eval "$SANDBOX_LAUNCH"', "sh", workdir, *policy.secrets]
    return Launch(argv, variables, {"libraries": base64.b64encode(_libraries()).decode()})


def _libraries() -> bytes:
    """A package that was built with npm out of reach lacks them. They then go where no command can change them."""
    folder = _JAVASCRIPT / "fetched"
    try:
        if not libraries.is_filled(folder):
            folder = state_directory("libraries")
        if not libraries.is_filled(folder):
            libraries.fill(folder)
        return (folder / libraries.BUNDLE).read_bytes()
    except (OSError, libraries.WrongHashError) as error:
        raise RequestError(
            f"TypeScript is not part of this installation, and could not be fetched into {folder} ({error}). Run "
            "`sandbox tools --tool-path TOOL` once where npm can be reached, or with a mirror in NPM_CONFIG_REGISTRY.",
            code="no_runtime",
        ) from None


def _python(policy: SandboxPolicy, has_kit: bool | None) -> Launch:
    if has_kit is False:
        raise RequestError("On a shared volume claim, a pod has no Python for tools. Approve it, or use own_claim.")
    variables = {}
    if has_kit:
        argv = kit.command("tools")
    else:
        # The host's own interpreter runs it, and may need this variable to find its libraries.
        code = _FIND_PACKAGE + kit.boot("tools")
        argv = [INTERPRETER, *FLAGS, "-c", code, *kit.library_folders(), str(PACKAGE)]
        if "LD_LIBRARY_PATH" in os.environ:
            variables["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    if policy.secrets:
        argv = ["/bin/sh", "-c", 'unset $1; shift; exec "$@"', "sh", " ".join(policy.secrets), *argv]
    return Launch(argv, variables, {"read_only": policy.read_only})
