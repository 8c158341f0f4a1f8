"""Brings an image into the store: skopeo fetches it, and each layer is checked and unpacked. It blocks."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field, ValidationError

from ..._base.errors import BackendError, PolicyError
from ..._base.places import has_space, state_is_full
from ..._base.progress import Bar
from ..._base.text import printable
from ..plan import Plan, crosses_link_in
from . import ids, store
from .store import Image, WorkFolder

# What one image may unpack to. A layer of a few kilobytes could otherwise fill any disk.
MAX_BYTES = 64 << 30
MAX_ENTRIES = 4_000_000
_MAX_DOCUMENT_BYTES = 8 << 20
_PULL_SECONDS = 4 * 3600
_SILENCE_SECONDS = 300  # A fetch that writes nothing for this long has hung.
_POLL_SECONDS = 0.2
_FETCHED_PERCENT = 70  # Of the bar. The rest is for unpacking.
_STEP_PERCENT = 10  # The steps are coarse because in a log each report is a line.
# PATH is not searched, since it may lead into the workspace. The last is where conda installs it.
_SEARCH_PATH = f"/usr/bin:/usr/local/bin:/run/current-system/sw/bin:{sys.base_prefix}/bin"
_LOOPBACK_REGISTRY = re.compile(r"(localhost|127\.\d+\.\d+\.\d+|\[::1\])(:\d+)?/")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

_Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_Document = TypeVar("_Document", bound=BaseModel)


class _Blob(BaseModel):
    digest: _Digest


class _Manifest(BaseModel):
    config: _Blob
    layers: list[_Blob]


class _Layers(BaseModel):
    diff_ids: list[_Digest] = Field(min_length=1, max_length=store.MAX_LAYERS)  # Of the uncompressed archives.


class _Settings(BaseModel):
    User: _Text | None = None
    Env: list[_Text] | None = None
    Entrypoint: list[_Text] | None = None
    Cmd: list[_Text] | None = None
    WorkingDir: _Text | None = None
    Volumes: dict[_Text, Any] | None = None


class _Config(BaseModel):
    os: str = "linux"
    architecture: str = ""
    config: _Settings | None = None
    rootfs: _Layers


class _Source(NamedTuple):
    reference: str  # As skopeo names it.
    version: tuple[int, ...] = ()  # It changes when a file does.
    verifies_tls: bool = True


class _UnusableError(Exception):
    """Its text is the reason."""


def image_for(plan: Plan, user: WorkFolder) -> Image:
    """The policy's image, whose layers stay for as long as `user` does. As with Docker, a tag is pulled once."""
    name = plan.policy.container.image
    assert name is not None
    if name.startswith(store.STORED):
        return _stored(name, user)
    source = _source(name, plan)
    key = store.name_for(source)
    if image := _ready(key, user):
        return image
    with WorkFolder.new(f"pull-{key}", wait=_PULL_SECONDS) as work:
        if image := _ready(key, user):  # Another sandbox has pulled it while this one waited.
            return image
        plan.report(f"Pulling the image {name}; this happens once")
        try:
            config, layers = _pull(source, work, _Progress(plan.report))
        except (_UnusableError, ids.ProgramError) as error:
            if not has_space(str(work.path)):  # skopeo does not notice if it cannot write its output.
                raise state_is_full() from None
            raise BackendError(
                f"The image {name} could not be pulled: {error}. Check container.image, and `docker login` or "
                "`skopeo login` for a private one.",
                code="image_unavailable",
            ) from None
        image = Image(key, name, config, layers, ids.own_ids().name)
        user.use(layers)
        work.add(image)
    return image


def _ready(key: str, user: WorkFolder) -> Image | None:
    image = store.find(key)
    if image is None or user.use(image.layers):
        return None
    return image


def _stored(name: str, user: WorkFolder) -> Image:
    image = _ready(name.removeprefix(store.STORED), user)
    if image is None:
        raise BackendError(f"The state directory has no image {name}. It was removed.", code="image_unavailable")
    if image.ids != ids.own_ids().name:
        raise BackendError(
            f"{name} was saved with other subordinate ids ({image.ids}), so its files would have the wrong owners. "
            "Restore /etc/subuid and /etc/subgid, or take the snapshot again.",
            code="image_unavailable",
        )
    return image


def _source(name: str, plan: Plan) -> _Source:
    transport, _, rest = name.partition(":")
    if transport not in ("docker-archive", "oci"):
        reference = name.removeprefix("docker://")
        # As Docker does, this trusts a registry on this machine that has no certificate.
        return _Source(f"docker://{reference}", verifies_tls=not _LOOPBACK_REGISTRY.match(reference))

    given, separator, tag = rest.partition(":")
    path = os.path.abspath(os.path.expanduser(given))
    # A command could aim such a link at any image on the host, and then read it at the next start.
    if crosses_link_in(path, plan.changeable):
        raise PolicyError(f"container.image: {path} goes through a link that commands could change. Name its target.")
    described_by = f"{path}/index.json" if transport == "oci" else path
    if not os.path.isfile(described_by):
        raise BackendError(f"container.image: there is no file {described_by}.", code="image_unavailable")
    status = os.stat(described_by)
    return _Source(f"{transport}:{path}{separator}{tag}", (status.st_ino, status.st_size, status.st_mtime_ns))


class _Progress:
    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._shown = 0

    def show(self, percent: int) -> None:
        percent -= percent % _STEP_PERCENT
        if percent > self._shown:
            self._shown = percent
            self._report(Bar("Layers", percent))


def _pull(source: _Source, work: WorkFolder, progress: _Progress) -> tuple[dict[str, Any], list[str]]:
    """Returns the image's settings and its layers."""
    _skopeo(["inspect", "--config", f"--tls-verify={source.verifies_tls}", source.reference], work, lambda: None)
    config = _read(_Config, work.path / "output")
    # Another name may have brought all of its layers already.
    if work.use(_layer_names(config)):
        config = _fetch_and_unpack(source, work, progress, len(config.rootfs.diff_ids))
    progress.show(100)
    settings = config.config or _Settings()
    return settings.model_dump(exclude_none=True), _layer_names(config)


def _layer_names(config: _Config) -> list[str]:
    wanted = ("linux", _ARCHITECTURES[os.uname().machine])
    if (config.os, config.architecture or wanted[1]) != wanted:
        raise _UnusableError(f"it is for {config.os[:20]!r} on {config.architecture[:20]!r}, not for this machine")
    return [store.name_for(digest) for digest in config.rootfs.diff_ids]


def _fetch_and_unpack(source: _Source, work: WorkFolder, progress: _Progress, layer_count: int) -> _Config:
    blobs = work.path / "blobs"

    def show_fetched() -> None:
        # Each layer counts the same. skopeo names a file by its digest when it has all of it.
        fetched = min(len(list(blobs.glob("[0-9a-f]" * 64))), layer_count)
        progress.show(_FETCHED_PERCENT * fetched // layer_count)

    options = ["--quiet", "--dest-decompress", "--remove-signatures", f"--src-tls-verify={source.verifies_tls}"]
    _skopeo(["copy", *options, source.reference, f"dir:{blobs}"], work, show_fetched)
    manifest = _read(_Manifest, blobs / "manifest.json")
    config = _read(_Config, _blob(blobs, manifest.config.digest))  # The tag may have moved since it was inspected.

    missing = work.use(_layer_names(config))
    digests = [each for each in dict.fromkeys(config.rootfs.diff_ids) if store.name_for(each) in missing]
    bytes_left = MAX_BYTES
    entries_left = MAX_ENTRIES
    for number, digest in enumerate(digests):
        progress.show(_FETCHED_PERCENT + (100 - _FETCHED_PERCENT) * number // len(digests))
        size, entries = _unpack(_blob(blobs, digest), store.name_for(digest), work, bytes_left, entries_left)
        bytes_left -= size
        entries_left -= entries
    return config


def _blob(blobs: Path, digest: str) -> Path:
    """Layers are shared by their digests, so a false one would put this image's files into other images."""
    name = digest.removeprefix("sha256:")
    with suppress(FileNotFoundError), open(blobs / name, "rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() == name:
            return blobs / name
    raise _UnusableError(f"nothing in it has the digest {digest}, which it lists")


def _unpack(blob: Path, name: str, work: WorkFolder, max_bytes: int, max_entries: int) -> tuple[int, int]:
    files = work.begin_layer(name)
    with open(blob, "rb") as archive:
        try:
            answer = ids.run("unpack", files, max_bytes, max_entries, holding=work.lock, stdin=archive)
        except ids.ProgramError as error:
            raise _UnusableError(f"the layer {blob.name[:12]} cannot be unpacked: {error}") from None
    blob.unlink()
    work.finish_layer(name)
    size, entries = map(int, answer.split())
    return size, entries


def _read(model: type[_Document], path: Path) -> _Document:
    with open(path, "rb") as file:
        content = file.read(_MAX_DOCUMENT_BYTES)
    try:
        return model.model_validate_json(content)
    except ValidationError as error:
        mistake = error.errors()[0]
        place = printable(".".join(map(str, mistake["loc"]))[:100])
        raise _UnusableError(f"its description cannot be used ({place}: {mistake['msg']})") from None


def _skopeo(arguments: list[str], work: WorkFolder, on_poll: Callable[[], None]) -> None:
    """Its output goes to the file `output`. It has our variables, and so finds the logins and proxies by itself."""
    program = shutil.which("skopeo", path=_SEARCH_PATH)
    if program is None:
        raise BackendError(
            "An image is fetched by skopeo, which is not installed. Install the package `skopeo`, or use Docker.",
            code="image_unavailable",
        )
    command = ids.command("bounded", os.getpid(), MAX_BYTES, program, f"--tmpdir={work.path}", *arguments)
    with open(work.path / "output", "wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE, cwd="/", pass_fds=[work.lock]
        )
    with process:
        try:
            complaint = _watch(process, work.path, on_poll)
        finally:
            process.kill()
    if process.returncode == 0:
        return
    if "no space left on device" in complaint or "disk quota exceeded" in complaint:
        raise state_is_full()
    _, _, reason = complaint.strip().rpartition("level=fatal msg=")
    raise _UnusableError(printable(reason.strip('"').replace('\\"', '"')[-500:]) or "skopeo failed")


def _watch(process: "subprocess.Popen[bytes]", folder: Path, on_poll: Callable[[], None]) -> str:
    """Wait for its end, for as long as it gets on and stays within bounds. Returns its standard error."""
    size = 0
    last_growth = time.monotonic()
    while True:
        with suppress(subprocess.TimeoutExpired):
            _, complaint = process.communicate(timeout=_POLL_SECONDS)
            return complaint.decode(errors="replace")
        on_poll()
        size, size_before = _bytes_in(folder), size
        if size != size_before:
            last_growth = time.monotonic()
        if size > MAX_BYTES:
            raise _UnusableError("it unpacks to more bytes or files than an image may have")
        if time.monotonic() - last_growth > _SILENCE_SECONDS:
            raise _UnusableError(f"nothing has arrived for {_SILENCE_SECONDS} s")


def _bytes_in(folder: Path) -> int:
    total = 0
    for path in (*folder.glob("*"), *folder.glob("blobs/*")):
        with suppress(FileNotFoundError):  # skopeo has just renamed it.
            total += path.stat().st_size
    return total
