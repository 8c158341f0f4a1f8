"""A sandbox as the environment of mini-swe-agent. Its settings have the names of those of its Docker environment."""

import os
import platform
import threading
import weakref
from typing import Any

try:
    from minisweagent.exceptions import Submitted
except ImportError as error:
    raise ImportError(f"{error}. Install the extra: pip install 'workspace-sandbox[mini-swe-agent]'") from None

from pydantic import BaseModel, ConfigDict, ValidationError

from .. import PolicyError, RequestError, SandboxError, SandboxPolicy, SyncSandbox
from ._commands import REFUSED, Output, deadline, is_for_the_model, with_remarks

__all__ = ["WorkspaceSandboxEnvironment"]

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class _Config(BaseModel):
    """It is saved with each trajectory, so it holds no token."""

    model_config = ConfigDict(extra="forbid")  # A misspelt `policy` must not mean the default one.

    policy: str | None = None
    image: str | None = None
    workspace: str | None = None
    url: str | None = None
    cwd: str = ""
    env: dict[str, str] = {}
    forward_env: list[str] = []
    timeout: float = 30
    interpreter: list[str] | None = None


class WorkspaceSandboxEnvironment:
    """Opens a sandbox as its settings say, or uses `box`, which the caller then opens and closes.

    Example:
        agent = DefaultAgent(model, WorkspaceSandboxEnvironment(image="python:3.13"), **config["agent"])
    """

    def __init__(self, box: SyncSandbox | None = None, **settings: Any) -> None:
        self.config = _config_from(settings)
        self._owns_box = box is None
        if box is None:
            box = _sandbox_for(self.config).open()
            # Its batch runners never call `cleanup`. A finalizer may run in the sandbox's own thread, which closing
            # waits for. At exit the sandbox closes by itself.
            closing = threading.Thread(target=box.close)
            weakref.finalize(self, closing.start).atexit = False
        elif not isinstance(box, SyncSandbox):
            raise RequestError("mini-swe-agent blocks. Pass a SyncSandbox.")
        elif settings.keys() & {"policy", "image", "workspace", "url"}:
            raise RequestError("The sandbox that you pass has its own `policy`, `image`, `workspace` and `url`.")
        self.box = box

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None) -> dict[str, Any]:
        """Raises mini-swe-agent's `Submitted` when the command hands in the result."""
        config = self.config
        command = action.get("command", "")
        seconds = deadline(self.box.policy, timeout or config.timeout)
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        output = Output()
        try:
            done = self.box.run(
                [*config.interpreter, command] if config.interpreter else command,
                cwd=cwd or config.cwd or None,
                env=forwarded | config.env,
                timeout=seconds,
                on_output=output.add,
            )
        except SandboxError as error:
            if not is_for_the_model(error):
                raise
            return {"output": str(error), "returncode": REFUSED, "exception_info": ""}

        text = output.of("stdout", "stderr").decode(errors="replace")
        first_line, _, submission = text.lstrip().partition("\n")
        if first_line.strip() == _SUBMIT and done.exit_code == 0 and not output.is_cut:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        text = with_remarks(text, [*output.remarks, *done.notices, *self.box.hints(done)])
        if done.timed_out:
            return {"output": text, "returncode": -1, "exception_info": f"It was killed after {seconds:g} seconds."}
        return {"output": text, "returncode": done.exit_code, "exception_info": ""}

    def get_template_vars(self, **others: Any) -> dict[str, Any]:
        return self.config.model_dump() | platform.uname()._asdict() | others

    def serialize(self) -> dict[str, Any]:
        name = f"{type(self).__module__}.{type(self).__name__}"
        return {"info": {"config": {"environment": self.config.model_dump(mode="json"), "environment_type": name}}}

    def cleanup(self) -> None:
        """Close the sandbox, unless it is the caller's."""
        if self._owns_box:
            self.box.close()


def _config_from(settings: dict[str, Any]) -> _Config:
    try:
        return _Config(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        known = ", ".join(_Config.model_fields)
        raise PolicyError(f"environment.{first['loc'][0]}: {first['msg']}. The settings are {known}.") from None


def _sandbox_for(config: _Config) -> SyncSandbox:
    if config.url:
        if config.image or config.workspace:
            raise PolicyError("With environment.url, the server's policy decides. Remove `image` and `workspace`.")
        if not os.environ.get("SANDBOX_TOKEN"):
            raise PolicyError("environment.url needs a token of that server. Export it as SANDBOX_TOKEN.")
        return SyncSandbox.remote(config.url, token=os.environ["SANDBOX_TOKEN"], policy=config.policy)
    if config.image is None:
        policy = SandboxPolicy.find(config.policy or os.environ.get("SANDBOX_POLICY") or "default")
    else:
        policy = SandboxPolicy.find(config.policy or "machine").replace(container={"image": config.image})
    # Otherwise it works where it was started, as with mini-swe-agent's local environment.
    is_in_image = config.image or policy.container.machine
    return SyncSandbox(config.workspace or (None if is_in_image else "."), policy)
