"""This interpreter and our programs, packed once into the store, so that an image needs no Python. It blocks."""

from collections.abc import Callable

from ..._base.errors import BackendError
from ..._base.places import has_space, state_is_full
from .. import kit, runtime
from ..plan import Plan
from . import ids, store

_PACK_SECONDS = 900


def bundles_for(plan: Plan, user: store.WorkFolder) -> dict[str, str]:
    """The directory of each that the sandbox needs, by its place inside."""
    wanted: dict[str, tuple[str, Callable[[str], None]]] = {}
    if not plan.in_image:
        wanted[runtime.DIRECTORY] = (store.runtime_bundle(), runtime.pack_into)
    if plan.needs_kit:
        wanted[kit.DIRECTORY] = (store.kit_bundle(), kit.pack_into)
    for name, pack in wanted.values():
        if user.use([name]):
            _add(name, pack)
    return {target: str(store.files_of(name)) for target, (name, _) in wanted.items()}


def _add(name: str, pack: Callable[[str], None]) -> None:
    with store.WorkFolder.new(name, wait=_PACK_SECONDS) as work:
        if not work.use([name]):
            return  # Another sandbox has packed it while this one waited.
        files = work.begin_layer(name)
        files.chmod(0o755)
        try:
            pack(str(files))
        except BackendError:
            if not has_space(str(files)):
                raise state_is_full() from None
            raise
        ids.run("trees", "flush", files)  # A crash must not leave a bundle of empty files.
        work.finish_layer(name)
