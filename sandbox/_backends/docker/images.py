"""The image that a sandbox runs: the policy's, plus one layer with the supervisor and an account for its user."""

import hashlib
import io
import os
import sys
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import docker
import docker.credentials.errors
import docker.errors
import docker.utils

from ..._base.errors import BackendError
from ..._base.places import shipped
from ..._policy.sections import Container
from ..._supervisor import FLAGS
from .. import runtime
from ..plan import PRIVATE_HOME
from .engine import engine_errors, remove_container, retried
from .owners import owner_labels
from .pulling import Layers

PREPARED = "workspace-sandbox-prepared"
_DEFAULT_BASE = "python:3.13-slim"
_MAX_ARCHIVE_BYTES = 256 << 20
_VOLUMES = f"{runtime.DIRECTORY}/volumes"
_preparing = threading.Lock()

Report = Callable[[str], None]
Details = dict[str, Any]  # as `docker image inspect` shows them


class Image(NamedTuple):
    name: str
    config: Details  # of the policy's image
    volumes: dict[str, str]  # each VOLUME that is to be kept in memory, and where the image has a copy of its content

    @property
    def variables(self) -> dict[str, str]:
        return dict(entry.partition("=")[::2] for entry in self.config.get("Env") or ())


def base_image(api: docker.APIClient, policy: Container, report: Report) -> Details:
    return _present(api, policy.image, report) if policy.image else _default(api, report)


def prepared_image(api: docker.APIClient, policy: Container, user: tuple[int, int], report: Report) -> Image:
    base = base_image(api, policy, report)
    config = base.get("Config") or {}
    paths = sorted({os.path.normpath("/" + path.lstrip("/")) for path in config.get("Volumes") or ()})
    if policy.writable_root:  # commands may fill the engine's disk anyway
        paths = []
    volumes = {path: f"{_VOLUMES}/{number}" for number, path in enumerate(paths)}
    tag = hashlib.sha256(f"{base['Id']} {user} {paths} {runtime.version()}".encode()).hexdigest()[:24]
    if _find(api, f"{PREPARED}:{tag}") is None:
        with _preparing, engine_errors(f"prepare the image {policy.image or 'default'}"):
            if _find(api, f"{PREPARED}:{tag}") is None:
                with unstarted(api, base["Id"], ["/"]) as container:
                    api.put_archive(container, "/", _runtime_archive(api, report))
                    api.put_archive(container, "/", _accounts_archive(api, container, user))
                    for path, copy in volumes.items():
                        _copy_volume(api, container, path, copy)
                    api.commit(container, PREPARED, tag, conf={"Labels": dict.fromkeys(owner_labels(""), "")})
    return Image(f"{PREPARED}:{tag}", config, volumes)


def _copy_volume(api: docker.APIClient, container: str, path: str, directory: str) -> None:
    """The tmpfs that takes a volume's place covers what the image has there."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo(directory.lstrip("/"))
        member.type, member.mode = tarfile.DIRTYPE, 0o755
        archive.addfile(member)
    api.put_archive(container, "/", buffer.getvalue())
    remedy = "An image's VOLUME is kept in memory, unless you set container.writable_root."
    with suppress(docker.errors.NotFound):
        # Without the dot, Docker would include the directory's own name and Podman would not.
        api.put_archive(container, directory, _download(api, container, f"{path}/.", remedy))


def _find(api: docker.APIClient, image: str) -> Details | None:
    with engine_errors(f"look up the image {image}"):
        try:
            return dict(retried(lambda: api.inspect_image(image)))
        except docker.errors.NotFound:
            return None


def _present(api: docker.APIClient, image: str, report: Report) -> Details:
    def pull() -> Any:
        repository, tag = docker.utils.parse_repository_tag(image)
        return api.pull(repository, tag or "latest", stream=True, decode=True)

    return _obtain(api, image, pull, "pull", "Check container.image, or fetch it with `docker pull`.", report)


def _default(api: docker.APIClient, report: Report) -> Details:
    base = os.environ.get("SANDBOX_BASE_IMAGE") or _DEFAULT_BASE
    recipe = (shipped("images") / "sandbox.Dockerfile").read_bytes()
    image = f"workspace-sandbox:{hashlib.sha256(recipe + base.encode()).hexdigest()[:12]}"

    def build() -> Any:
        options: dict[str, Any] = {"buildargs": {"BASE": base}, "network_mode": os.environ.get("SANDBOX_BUILD_NETWORK")}
        return api.build(fileobj=io.BytesIO(recipe), tag=image, forcerm=True, decode=True, timeout=1800, **options)

    remedy = "Name an image that you have (container.image, --image), or another base in SANDBOX_BASE_IMAGE."
    return _obtain(api, image, build, "build", remedy, report)


def _obtain(
    api: docker.APIClient,
    image: str,
    fetch: Callable[[], Iterable[dict[str, Any]]],
    verb: str,
    remedy: str,
    report: Report,
) -> Details:
    if found := _find(api, image):
        return found
    report(f"{verb.capitalize()}ing the image {image}; this happens once")
    problem = "it is still missing"
    with engine_errors(f"{verb} the image {image}"):
        try:
            problem = _follow(fetch(), report) or problem
        except docker.errors.APIError as error:
            problem = str(error.explanation)
        except (docker.credentials.errors.StoreError, docker.errors.DockerException) as error:
            if not isinstance(error.__cause__ or error, docker.credentials.errors.StoreError):
                raise
            problem = str(error.__cause__ or error)
            remedy = "Install that helper, or take credsStore and credHelpers out of ~/.docker/config.json."
    if found := _find(api, image):
        return found
    raise BackendError(f"Docker could not {verb} the image {image}: {problem}. {remedy}", code="image_unavailable")


def _follow(events: Iterable[dict[str, Any]], report: Report) -> str | None:
    """Report a build's output as it comes, and a pull as one bar. Returns the engine's last error."""
    layers, error = Layers(), None
    for event in events:
        error = event.get("error") or error
        if bar := layers.hear(event):
            report(bar)
        if line := event.get("stream", "").strip():
            if bar := layers.end():  # a build has pulled its base, and goes on
                report(bar)
            report(line)
    if error is None and (bar := layers.end()):
        report(bar)
    return error


@contextmanager
def unstarted(
    api: docker.APIClient, image: str, entrypoint: list[str], binds: list[str] | None = None
) -> Iterator[str]:
    created = api.create_container(
        image, entrypoint=entrypoint, labels=owner_labels(""), use_config_proxy=False,
        host_config=api.create_host_config(network_mode="none", binds=binds),
    )  # fmt: skip
    try:
        yield created["Id"]
    finally:
        remove_container(api, created["Id"])


def _directory_archive(directory: str, name: str) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.add(directory, name.lstrip("/"), filter=runtime.as_root)
    return buffer.getvalue()


def _runtime_archive(api: docker.APIClient, report: Report) -> bytes:
    if sys.platform != "linux":
        return borrowed_runtime(api, _present(api, _DEFAULT_BASE, report)["Id"])
    with tempfile.TemporaryDirectory() as scratch:
        runtime.pack_into(f"{scratch}/runtime")
        return _directory_archive(f"{scratch}/runtime", runtime.DIRECTORY)


def borrowed_runtime(api: docker.APIClient, donor: str) -> bytes:
    """For a host whose own interpreter does not run on Linux: pack that of an image."""
    with unstarted(api, donor, ["python3", *FLAGS, "/_supervisor/pack.py", runtime.DIRECTORY]) as container:
        api.put_archive(container, "/", _directory_archive(str(runtime.SOURCES), "_supervisor"))
        api.start(container)
        if api.wait(container, timeout=120)["StatusCode"]:
            raise BackendError(f"The Python of {donor} could not be packed: {api.logs(container, tail=1)!r}")
        return _download(api, container, runtime.DIRECTORY)


def _download(api: docker.APIClient, container: str, path: str, remedy: str = "Use another image.") -> bytes:
    data = bytearray()
    for chunk in api.get_archive(container, path)[0]:
        data += chunk
        if len(data) > _MAX_ARCHIVE_BYTES:
            raise BackendError(f"{path} in the image is over {_MAX_ARCHIVE_BYTES >> 20} MiB. {remedy}")
    return bytes(data)


def _accounts_archive(api: docker.APIClient, container: str, user: tuple[int, int]) -> bytes:
    """`whoami`, `~` and git need an entry for the user, and its home must be the private one."""
    uid, gid = (b"%d" % number for number in user)
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for file, number, rest in (
            ("passwd", uid, [gid, b"", PRIVATE_HOME.encode(), b"/bin/sh"]),
            ("group", gid, [b""]),
        ):
            rows = [line.split(b":") for line in _read_file(api, container, f"/etc/{file}").splitlines()]
            own = next((row for row in rows if row[2:3] == [number]), None)
            name = own[0] if own else b"root" if number == b"0" else b"sandbox"
            content = b"".join(b":".join(row) + b"\n" for row in [[name, b"x", number, *rest], *rows] if row is not own)
            member = tarfile.TarInfo(f"etc/{file}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def _read_file(api: docker.APIClient, container: str, path: str) -> bytes:
    try:
        data = _download(api, container, path)
    except docker.errors.NotFound:
        return b""
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        member = archive.next()
        file = archive.extractfile(member) if member and member.isfile() else None
        return file.read() if file else b""
