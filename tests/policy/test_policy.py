import json

import pydantic
import pytest

from sandbox import PolicyError, SandboxPolicy
from sandbox._backends.choice import choose
from sandbox._policy.files import PRESETS
from sandbox._policy.model import file_schema
from tests.support import REPOSITORY, SAMPLES, write_files

SAMPLE = SAMPLES / "policy-v1.toml"


def test_a_version_1_file_opens_whole():
    policy = SandboxPolicy.load(SAMPLE)
    assert (policy.backend, policy.bash_timeout, policy.max_output_bytes) == ("docker", 90, 65536)
    assert (policy.limits.memory, policy.limits.processes, policy.container.image) == (
        512 << 20,
        1024,
        "python:3.13-slim",
    )
    assert (policy.filesystem.protection, policy.filesystem.hidden, policy.commands.deny) == (
        "prevent",
        (".env",),
        ("git push",),
    )
    assert (policy.network[1], policy.secrets["TOKEN"].hosts, policy.env) == (
        "*.example.org:8443",
        ("api.example.com",),
        {"CI": "1"},
    )


@pytest.mark.parametrize("name", [*PRESETS, SAMPLE])
def test_a_policy_survives_a_dump_and_a_load(name, tmp_path):
    policy = SandboxPolicy(extends=name)
    write_files(tmp_path, {"p.toml": policy.to_toml(), "p.JSON": policy.model_dump_json()})
    assert SandboxPolicy.load(tmp_path / "p.toml") == SandboxPolicy.load(tmp_path / "p.JSON") == policy
    assert SandboxPolicy(**policy.model_dump()) == policy.replace() == policy


def test_the_defaults_that_are_not_validated_would_pass():
    unchecked = SandboxPolicy.model_construct()
    assert unchecked == SandboxPolicy.preset("default") == SandboxPolicy(**unchecked.model_dump())
    assert unchecked.model_dump_json() == SandboxPolicy.preset("default").model_dump_json()


def test_the_shipped_files_agree_with_the_code():
    assert SandboxPolicy.preset("default") == SandboxPolicy()
    assert sorted(path.stem for path in (REPOSITORY / "policy").glob("*.toml")) == sorted(PRESETS)
    assert json.loads((REPOSITORY / "policy/schema.json").read_text()) == file_schema(), "sandbox policy schema"


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1), ("utf-16-le", 1)])
def test_a_file_that_is_not_utf8_is_refused(tmp_path, encoding, line):
    (tmp_path / "p.toml").write_bytes("read_only = true\n# café\n".encode(encoding))
    with pytest.raises(PolicyError, match=f"line {line} is not UTF-8. Save the file as UTF-8"):
        SandboxPolicy.load(tmp_path / "p.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "P.TOML").write_bytes(("\n" + SAMPLE.read_text()).replace("\n", "\r\n").encode(encoding))
    assert SandboxPolicy.load(tmp_path / "P.TOML") == SandboxPolicy.load(SAMPLE)


def test_extends(tmp_path):
    base = 'env_allowlist = ["A"]\nenv = {X = "1"}\n[filesystem]\nhidden = ["a"]\nreadable = ["data"]\n'
    base += '[commands]\nallow = ["a"]\ndeny = ["a"]'
    child = {"extends": "sub/base.toml", "env_allowlist": ["B"], "env": {"Y": "2"}, "filesystem": {"hidden": ["b"]}}
    write_files(
        tmp_path, {"sub/base.toml": base, "p.json": json.dumps({**child, "commands": {"allow": ["b"], "deny": ["b"]}})}
    )
    policy = SandboxPolicy.load(tmp_path / "p.json")
    assert (policy.env_allowlist, policy.env, policy.filesystem.hidden) == (("B",), {"X": "1", "Y": "2"}, ("a", "b"))
    assert (policy.commands.allow, policy.commands.deny) == (("b",), ("a", "b"))
    assert policy.filesystem.readable == (f"{tmp_path}/sub/data",)


def test_deadlines_stay_in_order():
    assert SandboxPolicy(bash_timeout="1h").max_timeout == 3600
    assert SandboxPolicy(max_timeout=30).bash_timeout == 30
    with pytest.raises(pydantic.ValidationError, match="below bash_timeout"):
        SandboxPolicy(bash_timeout=60, max_timeout=30)
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        SandboxPolicy().network = "open"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("netwrk = 'none'", "unknown key 'netwrk'; did you mean 'network'"),
        ("Read_Only = true", "did you mean 'read_only'"),
        ("image = 'x'", r"belongs under \[container\]"),
        ("[filesystem]\nhiden = []", "filesystem: unknown key 'hiden'; did you mean 'hidden'"),
        ("bash_timeout = 'soon'", "bash_timeout: 'soon' is not a duration"),
        ("bash_timeout = 0", "bash_timeout: .*greater than 0"),
        ("bash_timeout = nan", "bash_timeout: "),
        ("network = 'example.com'", "network: .*or a list"),
        ("network = ['https://example.com']", "network.0: .*no scheme"),
        ("[filesystem]\nhidden = ['./.env']", "can never match"),
        ("[commands]\ndeny = ['\"']", "commands.deny.0"),
        ("[filesystem]\nprotected = ['[z-a]']", "matches nothing"),
        ("[commands]\ndeny = ['git *']", "no wildcard"),
        ("[commands]\ndeny = ['curl | sh']", "one command's first words"),
        ("secrets.A = 'x'", "secrets.A: must be a table, with keys from from_env"),
        ("redact = ['(']", "not an RE2 pattern"),
        ("[secrets]\nT = {from_env = 'T', hosts = ['example.com'], basic_user = 'x'}", "allow-list"),
        ("version = 2", "newer release"),
        ("extends = 'cii'", "did you mean 'ci'"),
        ("extends = 'p.toml'", "circle"),
        ("extends = 'absent.toml'", "No such file"),
        ("a = = 1", "not valid TOML.*line 1"),
        ("\0", "line 1 is not UTF-8"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_remedy(tmp_path, content, message):
    (tmp_path / "p.toml").write_text(content)
    with pytest.raises(PolicyError, match=f"p.toml: .*{message}"):
        SandboxPolicy.load(tmp_path / "p.toml")


def test_every_mistake_is_reported_in_the_file_that_made_it(tmp_path):
    write_files(
        tmp_path, {"base.toml": "[limits]\ncpus = 'many'", "p.toml": "extends = 'base.toml'\nx = 1\nbackend = 'vm'"}
    )
    with pytest.raises(PolicyError) as failure:
        SandboxPolicy.load(tmp_path / "p.toml")
    assert [line.removeprefix(f"{tmp_path}/")[:15] for line in str(failure.value).splitlines()] == [
        "p.toml: unknown",
        "p.toml: backend",
        "base.toml: limi",
    ]


@pytest.mark.parametrize(
    ("settings", "broken", "expected"),
    [
        ({}, "", "bubblewrap"),
        ({}, "bubblewrap", "landlock"),
        ({}, "bubblewrap landlock", "docker"),
        ({"extends": "trusted"}, "bubblewrap landlock docker", "process"),
        ({"extends": "trusted", "network": "none"}, "", "bubblewrap"),
        ({"read_only": True}, "bubblewrap landlock docker", "none"),
        ({"network": ["example.com"]}, "bubblewrap", "docker"),
        ({"filesystem": {"hidden": [".env"]}}, "bubblewrap", "docker"),
        ({"filesystem": {"protection": "prevent"}}, "bubblewrap", "docker"),
        ({"limits": {"cpus": 1}}, "", "bubblewrap"),
        ({"limits": {"cpus": 1}}, "bubblewrap", "docker"),
        ({"filesystem": {"workspace": "private", "hidden": [".env"]}}, "bubblewrap", "landlock"),
        ({"container": {"runtime": "runsc"}}, "", "docker"),
    ],
)
def test_the_lightest_mechanism_that_enforces_everything(settings, broken, expected):
    assert choose(SandboxPolicy(**settings), lambda name: "broken" if name in broken else None).mechanism == expected


def test_no_silent_downgrade():
    with pytest.raises(PolicyError, match=r"(?s)limits\.memory.*Install bubblewrap, start and use Docker"):
        choose(SandboxPolicy(backend="local", limits={"memory": "1GiB"}), lambda name: "no cgroup")
    with pytest.raises(
        PolicyError, match=r"(?s)process cannot enforce filesystem\.confine.*landlock does not work here: no"
    ):
        choose(SandboxPolicy(), lambda name: "no")
