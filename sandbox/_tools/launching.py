"""How the process for each language's tools is started inside the sandbox. It blocks."""

import base64
import os
from typing import Any, Literal

from .._backends import kit
from .._backends.local.process import INTERPRETER
from .._base.errors import RequestError
from .._base.places import PACKAGE, state_directory
from .._policy.model import SandboxPolicy
from .._supervisor import FLAGS
from . import libraries

Language = Literal["Python", "TypeScript"]
NO_RUNTIME = 86  # an exit code
# By its own path, the last argument, since the folder that holds it stays closed.
_FIND_PACKAGE = (
    "import sys,importlib.util as u;s=u.spec_from_file_location('sandbox',sys.argv.pop()+'/__init__.py');"
    "sys.modules['sandbox']=m=u.module_from_spec(s);s.loader.exec_module(m);"
)
_JAVASCRIPT = PACKAGE / "_inside/javascript"


def launcher(
    language: Language, policy: SandboxPolicy, workdir: str, has_kit: bool | None
) -> tuple[list[str], dict[str, str], dict[str, Any]]:
    """Its arguments, its further variables, and what it is told first. A tool gets a secret only by declaring it."""
    if language == "Python":
        return _python(policy, has_kit)
    loader, host, launch = ((_JAVASCRIPT / name).read_text("utf-8") for name in ("loader.js", "host.js", "launch.sh"))
    variables = {"SANDBOX_PROGRAM": f"(async (meta, native) => {{\n{loader}\n{host}\n}})", "SANDBOX_LAUNCH": launch}
    argv = ["/bin/sh", "-c", 'eval "$SANDBOX_LAUNCH"', "sh", workdir, *policy.secrets]
    return argv, variables, {"libraries": base64.b64encode(_libraries()).decode()}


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


def _python(policy: SandboxPolicy, has_kit: bool | None) -> tuple[list[str], dict[str, str], dict[str, Any]]:
    if has_kit is False:
        raise RequestError("On a shared volume claim, a pod has no Python for tools. Approve it, or use own_claim.")
    own = [INTERPRETER, *FLAGS, "-c", _FIND_PACKAGE + kit.boot("tools"), *kit.library_folders(), str(PACKAGE)]
    withheld = ["/bin/sh", "-c", 'unset $1; shift; exec "$@"', "sh", " ".join(policy.secrets)] if policy.secrets else []
    variables = {} if has_kit else {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    return [*withheld, *(kit.command("tools") if has_kit else own)], variables, {"read_only": policy.read_only}
