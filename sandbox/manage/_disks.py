"""The disks of kept machines: measured, and saved as images."""

from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Any

import docker.errors

from .._backends.building.builder import Surroundings, built_image
from .._backends.building.recipe import recipe_of
from .._backends.docker import kept
from .._backends.docker.accounts import MachineImage, image_with_account
from .._backends.docker.container import has_own_kernel, uses_gvisor
from .._backends.docker.disk import changed_bytes
from .._backends.docker.engine import connect, engine_errors, retried
from .._backends.docker.saving import COMMIT_SECONDS
from .._backends.keeping import container_name
from .._base.errors import BackendError
from .._policy.model import SandboxPolicy

_REPOSITORY = "workspace-sandbox-disk"
_CHUNK = 1 << 20
_COUNTS = 3  # One may fail only because the files changed meanwhile.


class Disks:
    """The disks of kept machines on Docker or Podman, and images of them. Every method blocks.

    A sandbox is named by its `keep_as`. A saved disk has a name of the caller's choice, and a copy takes no room.
    All methods raise `BackendError` if the engine fails.
    """

    @staticmethod
    def image(name: str) -> str:
        """The `container.image` that starts a machine from the saved disk of this name."""
        return f"{_REPOSITORY}:{name}"

    def confines_root(self, policy: SandboxPolicy) -> bool:
        """Whether root inside is not the host's root, or has a kernel of its own."""
        engine = connect()
        return engine.has("rootless") or engine.has("userns") or uses_gvisor(engine, policy)

    def first_image(self, policy: SandboxPolicy) -> MachineImage:
        """The policy's image, with an account for `container.user` and with `sudo`. It is made once."""
        container = policy.container
        if container.dockerfile:
            built = built_image(recipe_of(container), Surroundings(policy, lambda _: None, []))
            container = container.model_copy(update={"image": built})
        return image_with_account(connect().api, container)

    def size(self, id: str, image: str | None) -> int | None:
        """The bytes of a sandbox's disk with its image. While it has no container, those of `image`.

        None means that the engine cannot count them, as when a path is longer than the kernel's limit.
        """
        engine, name = connect(), container_name(id)
        with engine_errors("measure a container"):
            for _ in range(_COUNTS):
                try:
                    own_image, changed = engine.api.inspect_container(name)["Image"], changed_bytes(engine, name)
                except docker.errors.NotFound:
                    return int(engine.api.inspect_image(image or "")["Size"])
                if changed is not None:
                    return int(engine.api.inspect_image(own_image)["Size"]) + changed
        return None

    def is_visible(self, id: str, policy: SandboxPolicy) -> bool:
        """Whether the engine sees what a sandbox writes. A runtime with its own kernel may keep that to itself."""
        engine = connect()
        if not has_own_kernel(engine, policy):
            return True
        details = kept.find(engine, id)
        return details is not None and kept.has_mark(engine, details)

    def save(self, id: str, name: str) -> bool:
        """Save a sandbox's disk as it is now. Returns whether it has a container."""
        api: Any = connect().api
        with engine_errors("save a container"):
            try:
                container = retried(lambda: api.inspect_container(container_name(id)))
            except docker.errors.NotFound:
                return False
            # The image gets the settings of the original, in place of those that start the supervisor.
            original = api.inspect_image(container["Image"]).get("Config") or {}
            settings = {key: original.get(key) for key in ("Env", "Cmd", "User")}
            settings["Entrypoint"] = original.get("Entrypoint") or []
            settings["Labels"] = dict.fromkeys(container["Config"]["Labels"], "") | (original.get("Labels") or {})
            query = {"container": container["Id"], "repo": _REPOSITORY, "tag": name}
            api._raise_for_status(api.post(api._url("/commit"), params=query, json=settings, timeout=COMMIT_SECONDS))
        return True

    def copy(self, image: str, name: str) -> int:
        """Give an image one more name. It stays until all its names are removed. Returns its size."""
        api = connect().api
        with engine_errors("name an image"):
            api.tag(image, _REPOSITORY, name, force=True)
            return int(api.inspect_image(image)["Size"])

    def names(self) -> list[str]:
        """Of all saved disks on the engine."""
        api = connect().api
        with engine_errors("list images"):
            images = retried(lambda: api.images(name=_REPOSITORY))
        tags = (tag.rpartition("/")[2] for image in images for tag in image.get("RepoTags") or ())
        return [tag.partition(":")[2] for tag in tags if tag.startswith(f"{_REPOSITORY}:")]

    def remove(self, name: str) -> None:
        """It is no error if there is no such saved disk."""
        with engine_errors("remove an image"), suppress(docker.errors.NotFound):
            retried(lambda: connect().api.remove_image(self.image(name)))

    def export(self, names: Iterable[str], output: IO[bytes]) -> None:
        """Write saved disks as `docker save` does. What they share is written once."""
        api: Any = connect().api
        query = {"names": [self.image(name) for name in names]}
        with engine_errors("export an image"):
            # The client's own `get_image` takes one image, and its timeout is too short for a large one.
            response = api.get(api._url("/images/get"), params=query, stream=True, timeout=COMMIT_SECONDS)
            api._raise_for_status(response)
            output.writelines(response.iter_content(_CHUNK))

    def load(self, archive: IO[bytes]) -> None:
        """Take in what `export` wrote, under the names that it had."""
        api: Any = connect().api
        with engine_errors("load an image"):
            chunks = iter(lambda: archive.read(_CHUNK), b"")
            response = api.post(api._url("/images/load"), data=chunks, stream=True, timeout=COMMIT_SECONDS)
            api._raise_for_status(response)
            for event in api._stream_helper(response, decode=True):
                if problem := event.get("error"):
                    raise BackendError(f"Docker could not load an image: {problem}")
