"""An ordinary user, with no engine, and with or without subordinate ids."""

import base64
import ensurepip
import hashlib
import json
import re
import shutil
import subprocess
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from sandbox import BackendError, SyncSandbox
from tests import support
from tests.image.building import machine
from tests.image.evaluation import FORKS
from tests.machine import oracle

_LOGIN = "someone:password"
_ACCOUNT = "someone:$2b$04$GDFrJO74ls22sOKgcK8LYOTHrLE2TvHaeGNfTvt0UyPMEmxOFMWA."  # As htpasswd writes it.
_CONTROL = "Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: Test <test@example.com>\nDescription: Greets\n"


@pytest.fixture
def registry(tmp_path):
    """The address of one that wants `_LOGIN`."""
    support.require_program("docker-registry")
    (tmp_path / "accounts").write_text(_ACCOUNT)
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(tmp_path / "registry")}},
        "http": {"addr": "127.0.0.1:0"},
        "auth": {"htpasswd": {"realm": "test", "path": str(tmp_path / "accounts")}},
    }
    (tmp_path / "registry.yml").write_text(json.dumps(settings))
    log = tmp_path / "registry.log"
    command = ["docker-registry", "serve", tmp_path / "registry.yml"]
    with open(log, "w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            support.wait_until(lambda: "listening on" in log.read_text())
            yield re.search(r"listening on ([\d.:]+)", log.read_text())[1]
        finally:
            server.kill()


def push(source, name):
    options = ["-q", "--dest-tls-verify=false", f"--dest-creds={_LOGIN}", "--dest-compress-level=1"]
    subprocess.run(["skopeo", "copy", *options, source, f"docker://{name}"], check=True)


def log_in(home, registry):
    """As `docker login` does."""
    settings = {"auths": {registry: {"auth": base64.b64encode(_LOGIN.encode()).decode()}}}
    support.write_files(home, {".docker/config.json": json.dumps(settings)})


@pytest.fixture
def packages(tmp_path):
    """The port of a server with a Debian package, a wheel, and pip itself."""
    served = tmp_path / "served"
    served.mkdir()
    scripts = {
        "usr/bin/greet": "#!/bin/sh\necho hello\n",
        "DEBIAN/postinst": "#!/bin/sh -e\nuseradd -r greeter\ninstall -d -o greeter -m 700 /var/lib/greeter\n",
    }
    support.write_files(tmp_path / "greeter", {"DEBIAN/control": _CONTROL, **scripts})
    for name in scripts:
        (tmp_path / "greeter" / name).chmod(0o755)
    subprocess.run(["dpkg-deb", "-b", tmp_path / "greeter", served / "greeter.deb"], check=True, capture_output=True)
    content = (served / "greeter.deb").read_bytes()
    listing = f"Filename: greeter.deb\nSize: {len(content)}\nSHA256: {hashlib.sha256(content).hexdigest()}\n"
    (served / "Packages").write_text(_CONTROL + listing)

    with zipfile.ZipFile(served / "answer-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("answer.py", "print(42)")
        wheel.writestr("answer-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: answer\nVersion: 1\n")
        wheel.writestr("answer-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("answer-1.dist-info/RECORD", "")
    places = (Path(ensurepip.__file__).with_name("_bundled"), Path("/usr/share/python-wheels"))
    shutil.copy(next(path for place in places for path in place.glob("pip-*.whl")), served / "pip.whl")

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("ids", ["with-ids", pytest.param("without-ids", marks=pytest.mark.long)])
def test_pull_install_and_fork(ordinary, registry, packages, tmp_path, ids):
    support.require("docker")
    oracle.docker("save", "--output", tmp_path / "debian.tar", support.DEBIAN)
    push(f"docker-archive:{tmp_path}/debian.tar", f"{registry}/debian")
    log_in(ordinary.home, registry)
    found = json.loads(ordinary.python(ids, "-m", "tests.image.evaluation", f"{registry}/debian", str(packages)))
    assert found["reports"][0].startswith("Pulling")
    assert found["reports"][-1].endswith("100%")
    assert found["owner"] == ("greeter\n" if ids == "with-ids" else "root\n")
    assert found["answers"] == {str(number): f"hello\n{number}\n" for number in range(FORKS)}
    assert found["from_pip"] == "42\n"
    assert found["left"] == {"layers": 1, "work": 0}


def test_a_registry_says_why_it_refuses(registry, busybox, home):
    push(busybox, f"{registry}/busybox")
    with pytest.raises(BackendError, match=r"authentication required.*docker login"):
        SyncSandbox(None, machine(f"{registry}/busybox")).__enter__()
    log_in(home, registry)
    with pytest.raises(BackendError, match="manifest unknown"):
        SyncSandbox(None, machine(f"{registry}/busybox:absent")).__enter__()


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("ids", ["with-ids", "without-ids"])
def test_the_other_tests_pass_for_an_ordinary_user(ordinary, disk, ids):
    files = [f"tests/image/test_{name}.py" for name in ("layers", "running", "leftovers")]
    options = ["-q", "--tb=short", "-m", "", "-p", "no:cacheprovider", f"--basetemp={ordinary.home}/tests"]
    output = ordinary.python(ids, "-m", "pytest", *options, *files, SANDBOX_TEST_DISK=str(disk), CI="true")
    assert " passed" in output
