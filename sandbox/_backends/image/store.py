"""Images in the state directory. It blocks.

    images/layers/NAME/files   a layer, or a bundle of our own programs. It is whole, and never changes.
    images/records/KEY.json    an image or a snapshot: its settings, and the names of its layers.
    images/work/NAME/          the folder of a pull, or of a running sandbox. Its owner holds its lock.

All is made in a work folder, and renamed into place when it is whole. So a killed program leaves only an
unlocked work folder, or a layer that nothing lists. A work folder lists the layers that its owner uses. It
does so under the store's shared lock, and a sweep picks layers under the exclusive one.
"""

import errno
import hashlib
import os
import re
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ..._base.durable import flush_directory
from ..._base.errors import BackendError
from ..._base.places import state_directory, state_root
from ..._state import locks
from ..._state.formats import IMAGE
from .. import kit, runtime
from . import ids

STORED = "@"  # An image's name that begins so is the key of a record. No registry allows it in a name.
_BUNDLE = "bundle-"  # The start of the name of a layer that holds our own programs.
# Docker allows no more either. Each layer slows the lookup of a name, and takes room in the mount's options.
MAX_LAYERS = 127
_SNAPSHOT = "snapshot-"
_IN_USE = "layers"  # The file in which a work folder lists them.
_LOCK_SECONDS = 60
_RETRY_SECONDS = 0.05


@dataclass(frozen=True)
class Image:
    key: str
    name: str  # As the policy gave it.
    config: dict[str, Any]  # As `Config` in `docker image inspect`.
    layers: list[str]  # The lowest first.
    ids: str  # `Ids.name`, under which its files have their owners.


def _folder(name: str) -> Path:
    folder = state_directory("images") / name
    folder.mkdir(0o700, exist_ok=True)
    return folder


def _listing(name: str) -> list[Path]:
    """It makes nothing, so it works on a full disk."""
    return sorted((state_root() / "images" / name).glob("*"))


def _locked(*, shared: bool) -> AbstractContextManager[None]:
    busy = BackendError("The store of images stays locked. Is a `sandbox prune` suspended?", code="in_use")
    return locks.locked(state_directory("images"), busy, shared=shared, wait=_LOCK_SECONDS)


def name_for(*ingredients: object) -> str:
    """The name of a layer or a record. The ids are part of it, since they decide who owns the files."""
    return hashlib.sha256(repr((ids.own_ids().name, ingredients)).encode()).hexdigest()[:32]


def files_of(layer: str) -> Path:
    return state_root() / "images" / "layers" / layer / "files"


def snapshot_key(tag: str) -> str:
    return _SNAPSHOT + tag


def runtime_bundle() -> str:
    return f"{_BUNDLE}runtime-{runtime.version()}"


def kit_bundle() -> str:
    return f"{_BUNDLE}kit-{kit.version()}"


def _record(key: str) -> Path:
    if not re.fullmatch(r"[a-z0-9-]{1,64}", key):
        raise BackendError(f"{STORED}{key[:80]} is not the name of a stored image.", code="image_unavailable")
    return state_root() / "images" / "records" / f"{key}.json"


def find(key: str) -> Image | None:
    path = _record(key)
    try:
        return Image(key, **IMAGE.read(path))
    except FileNotFoundError:
        return None
    except TypeError:
        raise IMAGE.damaged(path) from None


class WorkFolder:
    """It stays locked until `close`, and for as long as any program lives that has inherited `lock`."""

    def __init__(self, path: Path, lock: int) -> None:
        self.path = path
        self.lock = lock

    @classmethod
    def new(cls, name: str | None = None, wait: float = _LOCK_SECONDS) -> Self:
        """Those who ask for the same `name` take turns."""
        path = _folder("work") / (name or os.urandom(6).hex())
        deadline = time.monotonic() + wait
        while time.monotonic() < deadline:
            path.mkdir(0o700, exist_ok=True)
            folder = cls.take(path)
            if folder is None:
                time.sleep(_RETRY_SECONDS)
            elif os.listdir(path):
                folder.remove()  # Its last owner was killed.
            else:
                ids.own_ids().give_to_root(path)
                return folder
        raise BackendError(f"Another program has been working in {path} for {wait:g} s. End it.", code="in_use")

    @classmethod
    def take(cls, path: Path) -> Self | None:
        """None if it is in use, or gone."""
        try:
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            return None
        with suppress(FileNotFoundError):
            # Whoever held the lock a moment ago may have removed the folder.
            if locks.try_lock(lock) and os.path.samestat(os.fstat(lock), os.stat(path)):
                return cls(path, lock)
        os.close(lock)
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(ids.ProgramError, OSError):  # A sweep tries again, and reports what stands in the way.
            self.remove()

    def remove(self) -> None:
        try:
            if self.path.exists():  # A sandbox's launcher removes its folder by itself.
                ids.run("trees", "remove", self.path, holding=self.lock)
        finally:
            os.close(self.lock)

    def use(self, layers: Iterable[str]) -> list[str]:
        """Keep these layers from being swept while this folder lasts. Returns those that the store lacks."""
        names = list(layers)
        with _locked(shared=True):
            with open(self.path / _IN_USE, "a") as listing:
                listing.writelines(f"{name}\n" for name in names)
            return [name for name in names if not files_of(name).parent.exists()]

    def begin_layer(self, name: str) -> Path:
        """Returns the empty directory for its files."""
        self.use([name])
        ids.own_ids().make_directory(self.path / name)
        ids.own_ids().make_directory(self.path / name / "files")
        return self.path / name / "files"

    def finish_layer(self, name: str) -> None:
        try:
            os.rename(self.path / name, _folder("layers") / name)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # Otherwise the pull of another image has brought it meanwhile.
                raise

    def add(self, image: Image) -> None:
        """Its layers are in the store, and this folder uses them."""
        fields = asdict(image)
        del fields["key"]
        flush_directory(_folder("layers"))
        IMAGE.write(self.path / "record.json", fields)
        os.rename(self.path / "record.json", _folder("records") / _record(image.key).name)
        flush_directory(_folder("records"))


def remove_snapshot(tag: str) -> None:
    """Its layer goes too, unless a later snapshot or an open sandbox rests on it."""
    _record(snapshot_key(tag)).unlink(missing_ok=True)
    sweep_work()
    _sweep_layers(keeps_bundles=True)


def sweep() -> list[str]:
    """Remove the folders of dead owners, the layers that nothing lists, and the bundles of other releases."""
    return sweep_work() + _sweep_layers(keeps_bundles=False)


def sweep_work() -> list[str]:
    removed = []
    problem = None
    for path in _listing("work"):
        if folder := WorkFolder.take(path):
            try:
                folder.remove()
                removed.append(path.name)
            except ids.ProgramError as error:
                problem = f"{path} cannot be removed ({error}). If your subordinate ids have changed, root must do it."
    if problem:
        raise BackendError(problem)
    return removed


def remove_unused_images() -> list[str]:
    """Returns their names. The next sandbox that wants one fetches it again. Snapshots keep their layers."""
    if not _listing("records"):
        return []
    sweep_work()
    removed = []
    with _locked(shared=False):
        in_use = _layers_in_use()
        for image in _images():
            if not image.key.startswith(_SNAPSHOT) and not in_use.issuperset(image.layers):
                _record(image.key).unlink()
                removed.append(image.name)
    _sweep_layers(keeps_bundles=False)
    return removed


def _images() -> list[Image]:
    return [image for path in _listing("records") if (image := find(path.stem))]


def _layers_in_use() -> set[str]:
    names: set[str] = set()
    for folder in _listing("work"):
        with suppress(FileNotFoundError):
            names.update((folder / _IN_USE).read_text().split())
    return names


def _sweep_layers(*, keeps_bundles: bool) -> list[str]:
    """Each becomes a work folder with no owner, so that a removal which is cut short leaves no partial layer."""
    if not _listing("layers"):
        return []
    own_bundles = [] if keeps_bundles else [runtime_bundle(), kit_bundle()]
    with _locked(shared=False):
        # The folders are read first, since a pull adds its record before it gives up its folder.
        needed = _layers_in_use().union(own_bundles, *(image.layers for image in _images()))
        for layer in _listing("layers"):
            if layer.name not in needed and not (keeps_bundles and layer.name.startswith(_BUNDLE)):
                os.rename(layer, _folder("work") / f"{layer.name}-{os.urandom(3).hex()}")
    return sweep_work()


def bytes_in_layers() -> int:
    """The user cannot look into the closed directories of subordinate owners, except from the namespace."""
    return int(ids.run("trees", "measure", _folder("layers")))
