"""Inspect's own checks, as installed. In Docker only, since some add users and touch /etc."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandbox.adapters.inspect_ai import WorkspaceSandboxEnvironment
from tests import support

pytestmark = pytest.mark.anyio

ADD_USERS = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
OPT_IN = {
    "user": "root",
    "writable_root": True,
    "capabilities": ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID"],
}
# As in Inspect's own tests the user is not root, since some checks expect a file's mode to keep it out.
MACHINE = {"machine": True, "user": "nobody", "workdir": "/tmp"}


def pytest_generate_tests(metafunc):
    """Every check meets the hardened container. Those that add users must fail there. All pass in a machine."""
    cases = [pytest.param({}, id="hardened")]
    if metafunc.function.__name__ in ADD_USERS:
        refused = pytest.mark.xfail(
            strict=True, reason="a hardened container has a read-only /etc and cannot change user"
        )
        cases = [pytest.param({}, id="hardened", marks=refused), pytest.param(OPT_IN, id="opted-in")]
    marks = () if metafunc.function.__name__ in ADD_USERS else pytest.mark.long
    cases.append(pytest.param(MACHINE, id="machine", marks=marks))
    metafunc.parametrize("sandbox_env", cases, indirect=True)


@pytest.fixture
async def sandbox_env(request):
    policy = support.policy_for("docker", container=request.param)
    environments = await WorkspaceSandboxEnvironment.sample_init("suite", policy, {})
    yield environments["default"]
    await WorkspaceSandboxEnvironment.sample_cleanup("suite", policy, environments, False)
