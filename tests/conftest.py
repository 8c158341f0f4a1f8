import gc
import os
import subprocess

import pytest
from hypothesis import HealthCheck, settings

from sandbox._commands import handshake
from sandbox._programs import forking
from tests import blocking, length, placements, support, tiers
from tests.kubernetes import selection

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--loop", default="asyncio", choices=["asyncio", "trio"], help="the event loop of async tests")
    parser.addoption("--tier", choices=tiers.NAMES, help="run only this part of the suite")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    length.mark(items)
    selection.select(config, items)
    support.keep_chosen(config, items)
    placements.select(config, items)
    tiers.select(config, items)


def pytest_collection_finish():
    gc.freeze()  # or every collection of garbage would go through all the frameworks that were imported


@pytest.fixture
def anyio_backend(request):
    return request.config.getoption("--loop")


@pytest.fixture(autouse=True)
def _own_state(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(tmp_path_factory.mktemp("state")))
    for name in ("SANDBOX_POLICY", "SANDBOX_LANDLOCK_ABI", "GITHUB_ACTIONS", "SANDBOX_URL", "SANDBOX_ID"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def blocking_calls(request):
    """Fails a test of the contract or the guardrails in which the product holds the event loop."""
    if request.path.parent.name not in ("contract", "guardrails") or placements.PLACEMENT == "remote":
        yield None
        return
    with blocking.watch() as calls:
        yield calls
    assert not calls, "The event loop was held. Use a thread, or add to tests/blocking.py:\n" + "\n".join(sorted(calls))


@pytest.fixture
def afresh(monkeypatch):
    """No warm interpreter, so that bwrap builds the sandbox if it is installed."""
    monkeypatch.setenv("SANDBOX_WARM_INTERPRETER", "0")


@pytest.fixture(autouse=True)
def _killing_the_warm_interpreter(monkeypatch):
    """For a further pass: it dies as soon as each sandbox has started."""
    if not os.environ.get("SANDBOX_TEST_KILL_WARM"):
        return
    wait_until_ready = handshake._wait_until_ready

    async def wait_and_kill(*arguments):
        times = await wait_until_ready(*arguments)
        if current := forking._current:
            current.process.kill()
        return times

    monkeypatch.setattr(handshake, "_wait_until_ready", wait_and_kill)


@pytest.fixture
def workspace(tmp_path):
    """`tmp_path` itself is outside it, and so the place for canaries."""
    (tmp_path / "ws").mkdir()
    return tmp_path / "ws"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home directory, in place of that of whoever runs the tests."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk], capture_output=True).returncode:
        support.missing("the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture(params=support.ALL)
def backend(request, monkeypatch, _own_state):
    """The name of each way to run a sandbox in turn; narrow it with `support.on`."""
    if request.param.startswith("landlock-"):
        monkeypatch.setenv("SANDBOX_LANDLOCK_ABI", request.param.removeprefix("landlock-"))
    support.require(request.param)
    return request.param


@pytest.fixture
def open_box(backend, workspace):
    """`async with open_box(**policy_changes) as box`."""
    return lambda **changes: placements.sandbox_for(workspace, support.policy_for(backend, **changes))


@pytest.fixture
async def box(open_box):
    async with open_box() as opened:
        yield opened


def pytest_terminal_summary(terminalreporter):
    reasons = {
        report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()) if not hasattr(report, "wasxfail")
    }
    for reason in sorted(reason for reason in reasons if "not available here" in reason):
        terminalreporter.write_line(reason.replace("Skipped: not available here", "NOT TESTED, since it is missing"))
