"""Which tests the usual run leaves to `-m long`, so that CI stays well under 45 minutes on two cores."""

import pytest

# These differ from `landlock` and `docker` only at the boundary, so the usual run tries only that.
_VARIANTS = {"landlock-4", "landlock-1", "busybox", "gvisor"}
_BOUNDARY = {"test_confinement.py", "test_owner.py", "test_docker.py", "test_docker_images.py", "test_local.py"}
_BOUNDARY |= {"test_docker_run.py"}
_EVERYWHERE = None
# A file or a test, and the backends on which it is long.
_LONG = {
    "test_shared_checkout.py": {"docker", "landlock"},
    "test_layouts.py": {"landlock"},
    "test_behaviour.py": _EVERYWHERE,  # .ci/installed runs it from the wheel
    "test_compose.py": _EVERYWHERE,
    "test_schemathesis_finds_no_server_error": _EVERYWHERE,
    "test_many_nested_repositories": _EVERYWHERE,
    "test_the_action_installs_itself": _EVERYWHERE,
    "test_the_default_image_is_built_on_first_use": _EVERYWHERE,
    "test_the_inspect_eval_finds_the_provider_by_name": _EVERYWHERE,
}


def mark(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        backend = parameters.get("backend")
        listed = [_LONG[name] for name in (item.path.name, item.originalname) if name in _LONG]
        is_variant = backend in _VARIANTS and item.path.name not in _BOUNDARY
        # The host's git does the same work for every backend, so the usual run tries the newer ones with one.
        is_variant |= backend == "docker" and parameters.get("any_git") in ("new", "reftable")
        if is_variant or any(backends is _EVERYWHERE or backend in backends for backends in listed):
            item.add_marker(pytest.mark.long)
