import os

import pytest

from tests import support

RIG = support.RIGS / "scripts"


@pytest.fixture
def policy_with(backend, monkeypatch, home):
    """`policy_with(runtime, **changes)`: a sandbox in which that is the runtime for scripts."""

    def policy(runtime, **changes):
        if runtime in ("node", "bun"):
            if not (RIG / "installed").exists():
                support.missing("Bun and Node (.ci/rigs/scripts installs them)")
            monkeypatch.setenv("PATH", f"{RIG}/{runtime}/bin:{os.defpath}")
            changes |= {"container": {"image": f"rig/{runtime}"}} if backend == "docker" else {}
        return support.policy_for(backend, **changes)

    return policy
