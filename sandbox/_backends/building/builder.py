"""Finding or building the image of a recipe, and removing those that are out of date. It all blocks."""

import hashlib
import json
import os
import re
import socket
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import IO, Any

import docker.errors

from ..._base.errors import BackendError, FileError, PolicyError
from ..._base.places import is_within
from ..._base.progress import Bar
from ..._base.text import printable
from ..._policy.model import SandboxPolicy, builds_with_network
from ..._workspace.resolver import Root
from ..docker.engine import DockerEngine, connect, engine_errors, retried
from ..docker.images import PREPARED, Report, find_image, find_or_pull
from ..plan import crosses_link_in
from . import context
from .plain import PlainDockerfile, folder_for, rewrite
from .recipe import Recipe, read_text

BUILT = "workspace-sandbox-built"
_LABEL = "workspace-sandbox.recipe"
_OFFLINE_NOTE = (
    "The build has no network, since the policy does not open one for it. If you trust the Dockerfile with all that "
    'the engine can reach, set container.build_network = "open", or pass --online-build.'
)
_SILENT_SECONDS = 3600  # For how long a step may print nothing.
_SHOWN_LINES = 20
_MAX_LINE = 500
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_STEP = re.compile(r"(?:\[\d+/\d+\] )?step \d+/\d+ ?: (.*)", re.IGNORECASE)
_CHATTER = re.compile(r" ?-{2,3}> |Removing intermediate container ")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")

# By a Dockerfile's path, so that sandboxes which open together wait for one build.
_locks: dict[str, threading.Lock] = {}


@dataclass(frozen=True)
class Surroundings:
    """What a build needs to know of the sandbox that it is for."""

    policy: SandboxPolicy
    report: Report
    changeable: list[str] = field(default_factory=list)  # The host's directories that commands can write.
    is_hidden: context.IsHidden = lambda path, is_directory: False
    abandoned: threading.Event = field(default_factory=threading.Event)  # Set once nobody waits for the image.


def built_image(recipe: Recipe, surroundings: Surroundings) -> str:
    """The name of an image that has this content, which is built if there is none."""
    if not os.path.isdir(recipe.context):
        raise PolicyError(f"The folder {recipe.context} does not exist, so nothing can be built. Correct the path.")
    for path in (os.path.dirname(recipe.dockerfile), recipe.context):
        if crosses_link_in(path, surroundings.changeable):
            raise PolicyError(f"{path} goes through a link that commands could change. Name the folder itself.")
    engine = connect()
    try:
        with _locks.setdefault(recipe.dockerfile, threading.Lock()), closing(Root(recipe.context)) as root:
            return _Build(engine, recipe, surroundings, root).find_or_build()
    except (OSError, FileError) as error:
        raise PolicyError(
            f"The files of {recipe.context} could not be packed for the build: {error}. "
            "List what cannot be read in .dockerignore, or make room in the temporary directory."
        ) from None


class _Build:
    def __init__(self, engine: DockerEngine, recipe: Recipe, surroundings: Surroundings, root: Root) -> None:
        self._engine = engine
        self._recipe = recipe
        self._surroundings = surroundings
        self._root = root
        self._is_offline = not builds_with_network(surroundings.policy)
        self._plain = self._rewritten()
        if self._is_offline:
            self._plain.mark_as_offline()
        self._listings = self._list_sources()

    def _read(self, path: str) -> str:
        folder = self._recipe.context if is_within(path, self._recipe.context) else os.path.dirname(path)
        return read_text(path, folder)

    def _rewritten(self) -> PlainDockerfile:
        recipe = self._recipe
        machine = self._engine.info["Architecture"]

        def find(image: str) -> dict[str, Any]:
            remedy = f"Check {recipe.dockerfile}, or fetch the image with `docker pull`."
            return find_or_pull(self._engine.api, image, self._surroundings.report, remedy)

        text = self._read(recipe.dockerfile) if recipe.text is None else recipe.text
        try:
            return rewrite(text, recipe.arguments, recipe.target, _ARCHITECTURES.get(machine, machine), find)
        except ValueError as error:
            raise PolicyError(printable(f"{recipe.dockerfile}: {error}")) from None

    def _list_sources(self) -> dict[int | None, context.Listing]:
        """By the mode that the files are to have."""
        ignore_file = next((self._read(path) for path in self._recipe.ignore_files if os.path.lexists(path)), "")
        files = context.Context(self._root, ignore_file, self._surroundings.is_hidden)
        listings = {}
        for mode in dict.fromkeys(source.mode for source in self._plain.sources):
            patterns = [source.pattern for source in self._plain.sources if source.mode == mode]
            listings[mode] = files.listing(patterns)
            for pattern in patterns:
                if not re.search(r"[*?\[]", pattern) and not context.is_among(pattern, listings[mode]):
                    raise PolicyError(
                        f"{self._recipe.dockerfile} copies {pattern!r}, which is not in {self._root.path}, or is "
                        "left out by .dockerignore or hidden by the policy. Add it, or name another context."
                    )
        return listings

    def _members(self) -> Iterator[context.Member]:
        yield context.text_member("Dockerfile", self._plain.text, 0o644)
        yield context.text_member(
            "arguments", json.dumps(self._plain.arguments, sort_keys=True), 0o644
        )  # For the hash.
        for path, (text, document_mode) in self._plain.documents.items():
            yield context.text_member(path, text, document_mode)
        for mode, listing in self._listings.items():
            yield from context.members(self._root, listing, folder_for(mode), mode)

    def _pack(self, destination: IO[bytes]) -> str:
        """Returns the name of the image that the archive makes."""
        return f"{BUILT}:{context.pack(self._members(), destination)[:24]}"

    def find_or_build(self) -> str:
        with open(os.devnull, "wb") as nowhere:
            name = self._pack(nowhere)
        if find_image(self._engine.api, name):
            return name
        with tempfile.TemporaryFile() as archive:
            name = self._pack(archive)  # A file may have changed meanwhile.
            archive.seek(0)
            self._build(archive, name)
        return name

    def _build(self, archive: IO[bytes], name: str) -> None:
        dockerfile = self._recipe.dockerfile
        note = ""
        network = os.environ.get("SANDBOX_BUILD_NETWORK")
        if self._is_offline:
            # Podman ignores Docker's name for this, and the build would have the host's own network.
            network = "NetworkDisabled" if self._engine.is_podman else "none"
            note = _OFFLINE_NOTE
            if self._plain.downloads:
                raise PolicyError(f"{dockerfile} has an ADD that downloads. {note}")

        self._surroundings.report(f"Building the image of {dockerfile}; this happens once")
        progress = _Progress(self._plain, self._surroundings.report)
        with engine_errors(f"build {dockerfile}"):
            events: Any = self._engine.api.build(
                fileobj=archive,
                custom_context=True,
                tag=name,
                buildargs=self._plain.arguments,
                labels={_LABEL: _label(self._recipe, name)},
                network_mode=network,
                use_config_proxy=False,  # The user's proxy settings may hold a password.
                rm=True,
                forcerm=True,
                decode=True,
                timeout=_SILENT_SECONDS,
            )
            with closing(events):  # The engine gives up a build whose client has gone.
                for event in events:
                    if self._surroundings.abandoned.is_set():
                        break
                    progress.take(event)
        if find_image(self._engine.api, name) is None:
            message = f"{dockerfile} could not be built. {progress.failure()}\n{note}"
            raise BackendError(message.strip(), code="image_unavailable")
        self._surroundings.report(Bar("Steps", 100))


class _Progress:
    """Follows the builder's output, for the bar and to explain a failure."""

    def __init__(self, plain: PlainDockerfile, report: Callable[[str], None]) -> None:
        self._steps = plain.steps
        self._report = report
        self._begun = 0
        self._output: deque[str] = deque(maxlen=_SHOWN_LINES)
        self._error = "the engine gave no reason"

    def take(self, event: dict[str, Any]) -> None:
        if event.get("error"):
            self._error = event["error"].strip()
        for line in _COLOUR.sub("", event.get("stream", "")).splitlines():
            if _STEP.fullmatch(line) and self._begun < len(self._steps):
                self._report(Bar("Steps", 100 * self._begun // len(self._steps)))
                self._begun = self._number_of(line)
                self._output.clear()
            elif line.strip() and not _CHATTER.match(line):
                self._output.append(line[:_MAX_LINE])

    def _number_of(self, announcement: str) -> int:
        """Podman passes over stages that are not needed, so steps cannot simply be counted."""
        for number in range(self._begun, len(self._steps)):
            line, _ = self._steps[number]
            if "".join(announcement.split()).endswith("".join(line.split())):
                return number + 1
        return self._begun + 1

    def failure(self) -> str:
        lines = [*self._output, self._error[-_MAX_LINE:]]
        shown = "".join(f"\n  {printable(line)}" for line in lines)
        if not self._begun:
            return shown
        _, instruction = self._steps[self._begun - 1]
        step = printable(f"{instruction.keyword} {instruction.arguments}"[:_MAX_LINE])
        return f"Line {instruction.line} failed: {step}{shown}"


def _label(recipe: Recipe, name: str) -> str:
    """Hexadecimal, since the builder would expand variables and quotes in a path."""
    variant = hashlib.sha256(ascii((recipe.context, sorted(recipe.arguments.items()), recipe.target)).encode())
    return json.dumps([socket.gethostname(), recipe.dockerfile, variant.hexdigest()[:12], name]).encode().hex()


def prune_built_images() -> list[str]:
    """Remove the images that were built here from a Dockerfile that has gone, or that has a newer image.

    Those that a container uses stay, as do the layers that a snapshot needs.
    """
    api = connect().api
    with engine_errors("list images"):
        images = retried(lambda: api.images(filters={"label": _LABEL}))
    newest: dict[tuple[str, str], str] = {}
    tags: list[tuple[str, tuple[str, str], str]] = []
    for image in sorted(images, key=lambda image: image["Created"]):
        try:
            host, dockerfile, variant, name = json.loads(bytes.fromhex(image["Labels"][_LABEL]))
        except (ValueError, TypeError):
            continue
        # An image with the supervisor's layer inherits the label, and goes with the one that it is made from.
        for tag in image.get("RepoTags") or ():
            repository = tag.rpartition("/")[2].partition(":")[0]
            if host == socket.gethostname() and repository in (BUILT, PREPARED):
                tags.append((tag, (dockerfile, variant), name))
                if repository == BUILT:
                    newest[dockerfile, variant] = name

    removed = []
    for tag, (dockerfile, variant), name in reversed(tags):
        if not os.path.exists(dockerfile) or newest.get((dockerfile, variant)) != name:
            with engine_errors("remove an image"), suppress(docker.errors.APIError):  # It is in use.
                api.remove_image(tag)
                removed.append(tag)
    return removed
