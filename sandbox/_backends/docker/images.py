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

from ..._base.errors import BackendError, PolicyError
from ..._base.places import PRIVATE_HOME, shipped
from ..._policy.sections import Container
from ..._supervisor import FLAGS
from .. import runtime
from .engine import engine_errors, remove_container, retried
from .owners import cleared_owner_labels, owner_labels
from .pulling import PullProgress

PREPARED = "workspace-sandbox-prepared"
# To the engine, these would be tags of an image called "docker-archive" or "oci", to be pulled from a registry.
_IN_A_FILE = ("docker-archive:", "oci:")
_DEFAULT_BASE = "python:3.13-slim"
_MAX_ARCHIVE_BYTES = 256 << 20  # What is copied out of an image passes through this program's memory.
_PULL_REMEDY = "Check container.image, or fetch it with `docker pull`."
_BUILD_SECONDS = 1800
_PACK_SECONDS = 120
_VOLUME_COPIES = f"{runtime.DIRECTORY}/volumes"
_prepare_lock = threading.Lock()

Report = Callable[[str], None]
Details = dict[str, Any]  # As `docker image inspect` shows them.
User = tuple[int, int]  # The ids of a user and of a group.


class Image(NamedTuple):
    name: str
    config: Details  # Of the policy's image.
    volumes: dict[str, str]  # Each VOLUME that becomes a tmpfs, and where the image has a copy of its files.

    @property
    def variables(self) -> dict[str, str]:
        variables = {}
        for assignment in self.config.get("Env") or ():
            name, _, value = assignment.partition("=")
            variables[name] = value
        return variables


# The policy's image.


def base_image(api: docker.APIClient, policy: Container, report: Report) -> Details:
    if policy.image and policy.image.startswith(_IN_A_FILE):
        raise PolicyError(
            f'container.image: {policy.image} is a file, which only backend = "local" runs. Choose that backend, '
            "or load the image into the engine and give its name."
        )
    if policy.image:
        return find_or_pull(api, policy.image, report)
    return _find_or_build_default(api, report)


def find_image(api: docker.APIClient, image: str) -> Details | None:
    with engine_errors(f"look up the image {image}"):
        try:
            return dict(retried(lambda: api.inspect_image(image)))
        except docker.errors.NotFound:
            return None


def find_or_pull(api: docker.APIClient, image: str, report: Report, remedy: str = _PULL_REMEDY) -> Details:
    def pull() -> Any:
        repository, tag = docker.utils.parse_repository_tag(image)
        return api.pull(repository, tag or "latest", stream=True, decode=True)

    return _find_or_fetch(api, image, pull, "pull", remedy, report)


def _find_or_build_default(api: docker.APIClient, report: Report) -> Details:
    base = os.environ.get("SANDBOX_BASE_IMAGE") or _DEFAULT_BASE
    dockerfile = (shipped("images") / "sandbox.Dockerfile").read_bytes()
    tag = hashlib.sha256(dockerfile + base.encode()).hexdigest()[:12]
    image = f"workspace-sandbox:{tag}"

    def build() -> Any:
        return api.build(
            fileobj=io.BytesIO(dockerfile),
            tag=image,
            buildargs={"BASE": base},
            network_mode=os.environ.get("SANDBOX_BUILD_NETWORK"),
            forcerm=True,
            decode=True,
            timeout=_BUILD_SECONDS,
        )

    remedy = "Name an image that you have (container.image, --image), or another base in SANDBOX_BASE_IMAGE."
    return _find_or_fetch(api, image, build, "build", remedy, report)


def _find_or_fetch(
    api: docker.APIClient,
    image: str,
    fetch: Callable[[], Iterable[dict[str, Any]]],
    verb: str,
    remedy: str,
    report: Report,
) -> Details:
    """`fetch` pulls or builds the image, as `verb` says, and returns the engine's events."""
    if details := find_image(api, image):
        return details
    report(f"{verb.capitalize()}ing the image {image}; this happens once")
    with engine_errors(f"{verb} the image {image}"):
        try:
            problem = _report_progress(fetch(), report) or "it is still missing"
        except docker.errors.APIError as error:
            problem = str(error.explanation)
        except (docker.credentials.errors.StoreError, docker.errors.DockerException) as error:
            # The failure of a credential helper may come wrapped in another error.
            cause = error.__cause__ or error
            if not isinstance(cause, docker.credentials.errors.StoreError):
                raise
            problem = str(cause)
            remedy = "Install that helper, or take credsStore and credHelpers out of ~/.docker/config.json."
    # Whatever the engine said, what counts is whether the image is there now.
    if details := find_image(api, image):
        return details
    raise BackendError(f"Docker could not {verb} the image {image}: {problem}. {remedy}", code="image_unavailable")


def _report_progress(events: Iterable[dict[str, Any]], report: Report) -> str | None:
    """Report a build's output as it comes, and a pull as one bar. Returns the engine's last error."""
    progress = PullProgress()

    def finish_bar() -> None:
        if full_bar := progress.finish():
            report(full_bar)

    last_error = None
    for event in events:
        if event.get("error"):
            last_error = event["error"]
        if bar := progress.update(event):
            report(bar)
        if line := event.get("stream", "").strip():
            finish_bar()  # A build that prints again has finished pulling its base.
            report(line)
    if last_error is None:
        finish_bar()
    return last_error


# Our layer on top of it.


def prepared_image(api: docker.APIClient, policy: Container, user: User, report: Report) -> Image:
    base = base_image(api, policy, report)
    config = base.get("Config") or {}
    volumes = _volumes_kept_in_memory(config, policy)
    # The tag covers all that goes into the layer, so an image that has it is up to date.
    ingredients = f"{base['Id']} {user} {list(volumes)} {runtime.version()}"
    tag = hashlib.sha256(ingredients.encode()).hexdigest()[:24]
    name = f"{PREPARED}:{tag}"
    if find_image(api, name) is None:
        with _prepare_lock, engine_errors(f"prepare the image {policy.image or 'default'}"):
            # Another thread may have made it while this one waited.
            if find_image(api, name) is None:
                _add_layer(api, base["Id"], tag, user, volumes, report)
    return Image(name, config, volumes)


def _volumes_kept_in_memory(config: Details, policy: Container) -> dict[str, str]:
    """The value of `Image.volumes`."""
    if policy.writable_root:
        return {}  # Commands can fill the engine's disk anyway.
    paths = {os.path.normpath("/" + path.lstrip("/")) for path in config.get("Volumes") or ()}
    return {path: f"{_VOLUME_COPIES}/{number}" for number, path in enumerate(sorted(paths))}


def _add_layer(api: docker.APIClient, base: str, tag: str, user: User, volumes: dict[str, str], report: Report) -> None:
    """The container is never started, so none of the image's own programs runs."""
    with temporary_container(api, base, ["/"]) as container_id:
        api.put_archive(container_id, "/", _runtime_archive(api, report))
        api.put_archive(container_id, "/", _accounts_archive(api, container_id, user))
        for path, copy in volumes.items():
            _copy_volume(api, container_id, path, copy)
        api.commit(container_id, PREPARED, tag, conf={"Labels": cleared_owner_labels()})


@contextmanager
def temporary_container(
    api: docker.APIClient,
    image: str,
    entrypoint: list[str],
    binds: list[str] | None = None,
    command: list[str] | None = None,
) -> Iterator[str]:
    """Yields the id of a container with no network that has not been started, and removes it afterwards."""
    created = api.create_container(
        image,
        command=command,
        entrypoint=entrypoint,
        labels=owner_labels(""),
        use_config_proxy=False,  # The user's proxy settings, which may hold a password, would be committed.
        host_config=api.create_host_config(network_mode="none", binds=binds),
    )
    try:
        yield created["Id"]
    finally:
        remove_container(api, created["Id"])


def _copy_volume(api: docker.APIClient, container_id: str, path: str, copy: str) -> None:
    """Copy a VOLUME's files to the directory `copy`, since the tmpfs that takes its place will cover them."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        directory = tarfile.TarInfo(copy.lstrip("/"))
        directory.type = tarfile.DIRTYPE
        directory.mode = 0o755
        archive.addfile(directory)
    api.put_archive(container_id, "/", buffer.getvalue())

    remedy = "An image's VOLUME is kept in memory, unless you set container.writable_root."
    with suppress(docker.errors.NotFound):
        # Without the dot, Docker would include the directory's own name and Podman would not.
        files = _download(api, container_id, f"{path}/.", remedy)
        api.put_archive(container_id, copy, files)


def _runtime_archive(api: docker.APIClient, report: Report) -> bytes:
    """The supervisor, with an interpreter to run it."""
    if sys.platform != "linux":
        python_image = find_or_pull(api, _DEFAULT_BASE, report)
        return borrowed_runtime(api, python_image["Id"])
    with tempfile.TemporaryDirectory() as scratch:
        runtime.pack_into(f"{scratch}/runtime")
        return _directory_archive(f"{scratch}/runtime", runtime.DIRECTORY)


def borrowed_runtime(api: docker.APIClient, image: str) -> bytes:
    """The same with the interpreter of `image`, for a host whose own does not run on Linux."""
    pack_command = ["python3", *FLAGS, "/_supervisor/pack.py", runtime.DIRECTORY]
    with temporary_container(api, image, pack_command) as container_id:
        api.put_archive(container_id, "/", _directory_archive(str(runtime.SOURCES), "_supervisor"))
        api.start(container_id)
        exit_code = api.wait(container_id, timeout=_PACK_SECONDS)["StatusCode"]
        if exit_code:
            last_line = api.logs(container_id, tail=1)
            raise BackendError(f"The Python of {image} could not be packed: {last_line!r}")
        return _download(api, container_id, runtime.DIRECTORY)


def _directory_archive(directory: str, name: str) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.add(directory, name.lstrip("/"), filter=runtime.as_root)
    return buffer.getvalue()


def _accounts_archive(api: docker.APIClient, container_id: str, user: User) -> bytes:
    """/etc/passwd and /etc/group with lines for the user, which `whoami`, `~` and git need."""
    uid, gid = user
    passwd = read_file(api, container_id, "/etc/passwd")
    group = read_file(api, container_id, "/etc/group")
    files = {
        "etc/passwd": _with_account(passwd, uid, f"{gid}::{PRIVATE_HOME}:/bin/sh"),
        "etc/group": _with_account(group, gid, ""),
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def _with_account(content: bytes, number: int, later_fields: str) -> bytes:
    """A passwd or group file that begins with our line for the id `number`.

    If the image has a line for that id, ours replaces it and keeps its name.
    """
    id_field = str(number).encode()
    name = b"root" if number == 0 else b"sandbox"
    lines = content.splitlines()
    for line in lines:
        fields = line.split(b":")
        if len(fields) > 2 and fields[2] == id_field:
            name = fields[0]
            lines.remove(line)
            break
    our_line = b":".join([name, b"x", id_field, later_fields.encode()])
    return b"".join(line + b"\n" for line in [our_line, *lines])


def read_file(api: docker.APIClient, container_id: str, path: str) -> bytes:
    """Anything but a regular file reads as empty."""
    try:
        data = _download(api, container_id, path)
    except docker.errors.NotFound:
        return b""
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        member = archive.next()
        if member is None or not member.isfile():
            return b""
        file = archive.extractfile(member)
        assert file is not None
        return file.read()


def _download(api: docker.APIClient, container_id: str, path: str, remedy: str = "Use another image.") -> bytes:
    """A path in the container, as a tar archive."""
    chunks, _ = api.get_archive(container_id, path)
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > _MAX_ARCHIVE_BYTES:
            raise BackendError(f"{path} in the image is over {_MAX_ARCHIVE_BYTES >> 20} MiB. {remedy}")
    return bytes(data)
