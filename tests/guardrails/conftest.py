import ensurepip
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import trustme

from sandbox import SyncSandbox
from sandbox._guardrails import proxy
from tests import support
from tests.guardrails.servers import TOKEN, web_server


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A file, a git repository and a package index."""
    root = tmp_path_factory.mktemp("site")
    (root / "hello.txt").write_text("hello\n")
    script = """git init -q work && cp hello.txt work && cd work && git add . &&
        git -c user.name=Test -c user.email=test@example.com commit -qm First &&
        git clone -q --bare . ../app.git && git -C ../app.git update-server-info"""
    subprocess.run(script, shell=True, cwd=root, check=True)
    (index := root / "simple" / "greeting").mkdir(parents=True)
    with zipfile.ZipFile(index / "greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "TEXT = 'hello'\n")
        wheel.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.0.dist-info/RECORD", "")
    return root


@pytest.fixture(params=["bubblewrap", "docker"])
def confined(request):
    return support.policy_for(request.param)


@pytest.fixture
def project(workspace):
    """The test image has no pip, so the workspace lends it one."""
    shutil.copy(next(Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl")), workspace / "pip.whl")
    return workspace


@pytest.fixture
def server(site, project, monkeypatch):
    async def resolve(host):
        return ["127.0.0.1"]

    authority = trustme.CA()
    authority.cert_pem.write_to_path(project / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(project / "ca.pem"))
    monkeypatch.setenv("MADE_UP", TOKEN)
    monkeypatch.setattr(proxy, "resolve", resolve)
    with web_server(site, authority.issue_cert("allowed.test", "other.test", "localhost")) as started:
        yield started


@pytest.fixture
def certificate(tmp_path, monkeypatch):
    """For a server on the host's loopback, to which every name leads. The host trusts its authority."""

    async def resolve(host):
        return ["127.0.0.1"]

    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("MADE_UP", TOKEN)
    monkeypatch.setattr(proxy, "resolve", resolve)
    return authority.issue_cert("allowed.test", "localhost")


@pytest.fixture
def open_keyed(workspace, certificate):
    """Opens a sandbox whose secret KEY goes to $URL, on this port. It can use the tests' own Python packages."""

    def open_on(port, **secret):
        secret = {"from_env": "MADE_UP", "hosts": ["allowed.test"], "header": "X-Key: {value}", "https": True, **secret}
        policy = support.policy_for(
            "bubblewrap",
            network=[f"allowed.test:{port}", "127.0.0.0/8"],
            secrets={"KEY": secret},
            env={"URL": f"https://allowed.test:{port}", "HOST": f"allowed.test:{port}"},
            filesystem={"readable": [sys.prefix]},
        )
        return SyncSandbox(workspace, policy)

    return open_on
