"""The steps of a template's build. Each is a command or a file call in the tenant's own sandbox, and never more."""

import posixpath
import re
import shlex
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

from anyio.to_thread import run_sync
from pydantic import Field, TypeAdapter, ValidationError

from ... import Sandbox
from ..._base.places import state_directory
from ..archives import Entry, Upload
from ..fleet import Fleet
from ..hosted import Hosted
from ..problems import Refusal, invalid
from ..routes.common import Table
from ..store.templates import Build
from .defaults import change_defaults, defaults_of
from .origins import in_a_shell
from .processes import launch
from .users import Acting
from .wire import Options, Text

if TYPE_CHECKING:
    from ... import SandboxFiles

_DEFAULT_USER = "user"
_KEPT_OUTPUT = 1000
_SPECIAL_IN_QUOTES = re.compile(r'(?P<is_escaped>\\\$)|["`\\]|\$(?=\()')
_ARGUMENT_COUNTS = {"RUN": (1, 2), "COPY": (2, 3, 4), "WORKDIR": (1,), "USER": (1,)}


class Step(Options):
    type: Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
    args: Annotated[list[Text], Field(fail_fast=True)] = Field(default_factory=list)
    files_hash: str = ""
    # Nothing is cached, so each step is always run.
    force: bool | None = None
    force_upload: bool | None = None

    def require_sound(self) -> None:
        self.require_known()
        is_sound = len(self.args) % 2 == 0 if self.type == "ENV" else len(self.args) in _ARGUMENT_COUNTS[self.type]
        if not is_sound:
            raise invalid(f"A step {self.type} cannot have {len(self.args)} arguments.")

    def shown(self) -> str:
        """The values of variables may be secrets, and a log is stored as plain text."""
        return " ".join([self.type, *(self.args[::2] if self.type == "ENV" else self.args)]).strip()


class Steps:
    """What a step sets is kept in the sandbox's record, from which the snapshot takes it."""

    def __init__(self, fleet: Fleet, build: Build, hosted: Hosted, say: Callable[[str], None]) -> None:
        self._fleet = fleet
        self._build = build
        self._hosted = hosted
        self._say = say

    async def take(self, step: Step) -> None:
        async with self._hosted.call(writes=True) as box:
            match step.type:
                case "RUN":
                    await self._run(box, *step.args)
                case "COPY":
                    await self._copy(box, step.files_hash, *step.args)
                case "ENV":
                    await self._set_variables(box, dict(zip(step.args[::2], step.args[1::2], strict=True)))
                case "WORKDIR":
                    await self._set_directory(box, step.args[0])
                case "USER":
                    await self._set_user(box, step.args[0])

    async def _run(self, box: Sandbox, command: str, user: str | None = None) -> None:
        job = await launch(Acting(self._hosted, user), box, in_a_shell(command), None)
        last = ""
        with job.follow() as pieces:
            async for piece in pieces:
                text = piece.data.decode(errors="replace")
                last = (last + text)[-_KEPT_OUTPUT:]
                self._say(text)
        if job.exit_code:
            raise invalid(f"The command {command[:200]!r} ended with {job.exit_code}. {last}".strip())

    async def _set_variables(self, box: Sandbox, variables: dict[str, str]) -> None:
        for name, value in variables.items():
            if "$" in value:  # As in a Dockerfile, it names other variables, and runs no command.
                quoted = _SPECIAL_IN_QUOTES.sub(lambda found: found["is_escaped"] or f"\\{found[0]}", value)
                variables[name] = await self._checked(box, f'printf %s "{quoted}"', Acting(self._hosted, None).user)
        try:
            env = TypeAdapter(Table).validate_python(self._hosted.record.details.env | variables)
        except ValidationError as error:
            raise invalid(f"The variables cannot be set: {error.errors()[0]['msg']}.") from None
        await self._hosted.change(env=env)

    async def _set_user(self, box: Sandbox, name: str) -> None:
        """As at E2B, a user who is missing is made."""
        if self._hosted.user_for(name) is not None:
            quoted = shlex.quote(name)
            add = f"id -- {quoted} || useradd --create-home --shell /bin/bash -- {quoted}"
            await self._checked(box, add, self._hosted.user_for("root"))
        await change_defaults(self._hosted, user=name)

    async def _set_directory(self, box: Sandbox, path: str) -> None:
        path = await Acting(self._hosted, None).absolute(path)
        files = self._maker().files(box)
        made = await run_sync(_missing, files, {path})
        await run_sync(files.mkdir, path)
        await self._give(box, made, None)
        await change_defaults(self._hosted, workdir=path)

    async def _copy(
        self, box: Sandbox, files_hash: str, source: str, destination: str, owner: str = "", mode: str = ""
    ) -> None:
        if not re.fullmatch(r"[0-7]{0,4}", mode):
            raise invalid(f"{mode[:20]!r} is no mode. Write it in octal, as 0755.")
        target = await Acting(self._hosted, None).absolute(destination)
        files = self._maker().files(box)
        with tempfile.TemporaryFile(dir=state_directory("server")) as archive:
            await run_sync(self._fleet.records.templates.read_upload, self._build, files_hash, archive)
            archive.seek(0)
            upload = await run_sync(Upload, archive, ".", self._fleet.settings.limits)
            await self._hosted.require_room(upload.size)
            is_directory = destination.endswith("/") or await run_sync(_is_directory, files, target)
            upload.entries = _placed(upload.entries, source, target, is_directory)
            directories = {path if member.isdir() else posixpath.dirname(path) for path, member in upload.entries}
            made = await run_sync(_missing, files, directories)
            await run_sync(upload.unpack, files)
        await self._give(box, [*made, *(path for path, member in upload.entries if not member.isdir())], owner)
        if mode:
            regular = [path for path, member in upload.entries if member.isfile()]
            await self._checked(box, f"xargs -0r chmod {mode} --", self._maker().user, regular)

    def _maker(self) -> Acting:
        """Who makes files and directories. Without root, they can lie only where the user may write."""
        return Acting(self._hosted, "root" if self._hosted.has_root else None)

    async def _give(self, box: Sandbox, paths: list[str], owner: str | None) -> None:
        owner = owner or defaults_of(self._hosted.record).user or _DEFAULT_USER
        self._hosted.user_for(owner.partition(":")[0])
        if self._hosted.has_root:
            with_group = owner if ":" in owner else f"{owner}:"
            await self._checked(box, f"xargs -0r chown -h -- {shlex.quote(with_group)}", self._maker().user, paths)

    async def _checked(self, box: Sandbox, command: str, user: str | None, paths: list[str] | None = None) -> str:
        listing = "\0".join(paths or []).encode(errors="surrogateescape")
        done = await box.run(command, user=user, stdin=listing)
        if done.exit_code:
            raise Refusal(400, "step_failed", done.stderr.strip()[-_KEPT_OUTPUT:] or f"It ended with {done.exit_code}.")
        return done.stdout


def _is_directory(files: "SandboxFiles", path: str) -> bool:
    return files.exists(path) and files.stat(path).kind == "directory"


def _missing(files: "SandboxFiles", directories: set[str]) -> list[str]:
    """Those of them, and of their parents, that do not exist yet."""
    missing: set[str] = set()
    for path in sorted(directories):
        while path not in missing and path != "/" and not files.exists(path):
            missing.add(path)
            path = posixpath.dirname(path)
    return sorted(missing)


def _placed(entries: list[Entry], source: str, target: str, is_directory: bool) -> list[Entry]:
    """Where each entry goes. The archive names them from the client's own directory.

    One file becomes the target, or goes into it if that is a directory. Of a directory or a pattern, what lies below
    the part without wildcards goes into the target.
    """
    source = posixpath.normpath(source)
    if len(entries) == 1 and posixpath.normpath(entries[0].path) == source and not entries[0].member.isdir():
        path = posixpath.join(target, posixpath.basename(source)) if is_directory else target
        return [entries[0]._replace(path=path)]
    base = source.split("/")
    for entry in entries:
        base = list(posixpath.commonprefix([base, posixpath.normpath(entry.path).split("/")]))
    return [
        entry._replace(path=posixpath.join(target, *posixpath.normpath(entry.path).split("/")[len(base) :]))
        for entry in entries
    ]
