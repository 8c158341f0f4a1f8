"""The registries that the sandbox takes over from the user bring no credential along."""

import json

import pytest

from sandbox import SyncSandbox
from sandbox._backends.registries import users_registries
from tests import support

TOKEN = "k3Xp9Qz7Lm2Vb8Nc"


def settings(address):
    quoted = json.dumps(address)
    mirror = f"<mirror><id>m</id><mirrorOf>*</mirrorOf><url>{address}</url></mirror>"
    return {
        ".npmrc": f"registry={address}\n",
        ".config/pip/pip.conf": f"[global]\nindex-url = {address}\n",
        ".config/uv/uv.toml": f"[[index]]\nurl = {quoted}\n",
        ".cargo/config.toml": f"[registries.us]\nindex = {quoted}\n",
        ".config/go/env": f"GOPROXY={address},direct\n",
        ".m2/settings.xml": f"<settings><mirrors>{mirror}</mirrors></settings>",
    }


def copies(home, address):
    support.write_files(home, settings(address))
    found = users_registries(lambda path: path.startswith(str(home)), {"UV_INDEX": f"us={address}"})
    assert len(found.files) == 6 and not found.problems
    return [*found.files.values(), found.variables["UV_INDEX"]]


@pytest.mark.parametrize(
    ("address", "secret"),
    [
        (f"https://index.test/{TOKEN}/acme/python/simple/", TOKEN),
        ("https://index.test/0123456789abcdef0123456789abcdef/simple", "0123456789abcdef"),
        ("https://index.test/t/ac-dc/simple", "ac-dc"),
        ("https://index.test/3f2a8c1e-7b4d-4e9a-b1c6-5d8e2f7a9c30/simple", "5d8e2f7a9c30"),
        ("https://index.test/made-up-token/simple", "made-up"),
        (f"https://index.test/simple;auth={TOKEN}", TOKEN),
        ("https://me:first/second@index.test/simple", "first"),
        ("https://me:first'second@index.test/simple", "first"),
        ("https://me:first,second@index.test/simple", "second"),
        (f"HTTPS://me:{TOKEN}@index.test/simple", TOKEN),
    ],
)
def test_no_tool_gets_a_credential(home, address, secret):
    for text in copies(home, address):
        assert secret not in text and "index.test/" in text


@pytest.mark.parametrize(
    "address",
    [
        "https://index.test/artifactory/api/pypi/pypi-remote/simple",
        "http://index.test:3141/root/pypi/+simple/",
        "https://index.test/api/v4/projects/12345678/packages/pypi/simple",
        "https://index.test/Acme/My%20Project/_packaging/MainFeed@Release/npm/registry/",
        "https://index.test/repository/maven2/",
        "http://mirror:4873/@scope/",
        "https://index.test",
    ],
)
def test_ordinary_addresses_pass_whole(home, address):
    for text in copies(home, address):
        assert address in text


def test_an_ssh_index_keeps_its_account_and_loses_its_password(home):
    indexes = f'[registries]\na.index = "ssh://git@a.test/index.git"\nb.index = "ssh://me:{TOKEN}@b.test/index.git"\n'
    support.write_files(home, {".cargo/config.toml": indexes})
    text = users_registries(lambda path: path.startswith(str(home)), {}).files[".cargo/config.toml"]
    assert '"ssh://git@a.test/index.git"' in text and '"ssh://b.test/index.git"' in text


def test_a_failed_install_says_why_the_address_differs(project, home, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"https://index.test/{TOKEN}/simple")
    with SyncSandbox(project, support.policy_for("bubblewrap", inherit_settings=True)) as box:
        assert TOKEN not in box.run("env; grep -r . ~").stdout
        failed = box.call("bash", {"command": "python3 pip.whl/pip --retries 0 download greeting"})
    assert "may be a token" in failed.text and TOKEN not in failed.text
