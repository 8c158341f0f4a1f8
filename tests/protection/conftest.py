import pytest

from sandbox import SyncSandbox
from tests.checkouts import GITS, use_git
from tests.support import policy_for


@pytest.fixture(params=GITS)
def any_git(request, monkeypatch, home):
    """git 2.39, and a current one with files and with a reftable."""
    use_git(request.param, monkeypatch)
    return request.param


@pytest.fixture
def sandbox(backend, workspace):
    """`with sandbox(**policy_changes) as box`."""
    return lambda directory=workspace, **changes: SyncSandbox(directory, policy_for(backend, **changes))
