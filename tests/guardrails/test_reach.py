"""The allow-list's decisions. Nothing here connects or looks a name up."""

from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox._guardrails.network_rules import NetworkRules, proxy_environment
from sandbox._guardrails.targets import Refusal, Target, is_public, parse_target
from sandbox._policy.destinations import parse_destination
from sandbox._policy.model import SandboxPolicy

PUBLIC = ip_address("93.184.215.14")


def allows(network, authority):
    try:
        NetworkRules(SandboxPolicy(network=network)).require(parse_target(authority, 443))
    except Refusal:
        return False
    return True


@pytest.mark.parametrize(
    ("entry", "allowed", "denied"),
    [
        ("api.example.com", "API.example.com.:80", "api.example.com:8443"),
        ("api.example.com", "api.example.com", "api.example.com.other.test"),
        ("example.com", "example.com", "notexample.com"),
        ("*.example.org:8443", "a.b.example.org:8443", "example.org:8443"),
        ("*.example.org", "a.example.org", "other.test\0.example.org"),
        ("*.example.org", "a.example.org", "other.test#.example.org"),
        ("*.example.org", "a.example.org", "*.example.org"),
        ("*.example.org", "xn--a.example.org", "é.example.org"),
        ("10.1.0.0/16:5432", "10.1.2.3:5432", "10.2.0.1:5432"),
        ("[fd00::1]:8080", "[fd00:0::1]:8080", "[fd00::2]:8080"),
        ("*", str(PUBLIC), "10.0.0.1"),
        ("*", "example.com", "0x7f.1"),
        ("*", "example.com", "2130706433"),
    ],
)
def test_an_entry_allows_what_it_names(entry, allowed, denied):
    assert allows([entry], allowed)
    assert not allows([entry], denied)
    assert not allows([], allowed)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.text("aE.:[]0%*/@\0\n -_é", max_size=12), st.sampled_from(["", ".example.org", "example.org", ".example.org:1"])
)
def test_whatever_is_allowed_is_a_plain_name_under_the_suffix(start, end):
    if allows(["*.example.org"], start + end):
        host, port = parse_target(start + end, 443)
        assert host.endswith(".example.org") and port == 443
        assert not set(host) - set("abcdefghijklmnopqrstuvwxyz0.-_")


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.0.0.1", "172.16.0.1", "192.168.0.1", "169.254.0.1", "100.64.0.1", "192.0.0.100"),
        *("224.0.0.1", "255.255.255.255", "::", "::1", "fe80::1", "fd00::1", "fec0::1", "ff0e::1", "::ffff:10.0.0.1"),
        *("::10.0.0.1", "64:ff9b::a00:1", "64:ff9b:1::1", "2002:a00:1::", "2001::1"),
    ],
)
def test_a_name_may_not_lead_to_an_address_that_is_not_public(address):
    reach, target, address = NetworkRules(SandboxPolicy(network=["a.test"])), Target("a.test", 443), ip_address(address)
    assert reach.dialable_addresses(target, [address, PUBLIC]) == [PUBLIC]
    with pytest.raises(Refusal, match="not a public address"):
        reach.dialable_addresses(target, [address])
    named = SandboxPolicy(network=["a.test", Target(address, 443).authority()])
    assert NetworkRules(named).dialable_addresses(target, [address]) == [address]


def test_a_named_address_keeps_to_its_port():
    private = [ip_address("10.0.0.1")]
    assert is_public(ip_address("2606:2800::1"))
    reach = NetworkRules(SandboxPolicy(network=["a.test:8443", "10.0.0.0/8"]))
    assert reach.dialable_addresses(Target("a.test", 8443), private)
    with pytest.raises(Refusal):
        NetworkRules(SandboxPolicy(network=["*", "10.0.0.1:5432"])).dialable_addresses(Target("a.test", 443), private)


def test_the_environment_points_programs_and_git_at_the_proxy():
    secret = {"from_env": "V", "hosts": ["*.git.test"], "basic_user": "me"}
    network = ["*.git.test", "a.git.test", "b.test", "localhost:8443"]
    policy = SandboxPolicy(network=network, secrets={"T": secret}, env={"GIT_CONFIG_COUNT": "1"})
    variables = proxy_environment(policy, 3128)
    assert variables["https_proxy"] == variables["HTTP_PROXY"] == "http://127.0.0.1:3128"
    assert variables["NO_PROXY"] == "localhost,127.0.0.1,::1,0.0.0.0"
    assert {name: value for name, value in variables.items() if name.startswith("GIT")} == {
        "GIT_CONFIG_COUNT": "2",
        "GIT_CONFIG_KEY_1": "url.http://a.git.test/.insteadOf",
        "GIT_CONFIG_VALUE_1": "https://a.git.test/",
    }


@pytest.mark.parametrize("port", [1, 79, 81, 65535])
def test_an_entry_and_a_target_keep_their_port(port):
    assert parse_destination(f"a.test:{port}").ports == (port,)
    assert parse_target(f"a.test:{port}", 443) == Target("a.test", port)


@pytest.mark.parametrize("entry", ["a.test:0", "a.test:65536", "a.test:", "\N{KELVIN SIGN}.test", "10.0.0.1/8"])
def test_what_is_no_destination_is_refused(entry):
    with pytest.raises(ValueError, match="is not a destination"):
        parse_destination(entry)


def test_a_name_matches_only_itself_and_no_address_entry():
    assert allows(["m.test"], "m.test")
    assert not allows(["m.test"], "a.test")
    assert not allows(["m.test"], "z.test")
    assert not allows(["10.0.0.0/8"], "m.test")
    assert not allows(["m.test", "*.test"], str(PUBLIC))


def test_a_target_has_at_most_260_characters():
    longest = "a." * 129 + "ab"
    assert parse_target(longest, 443).host == longest
    with pytest.raises(Refusal) as refused:
        parse_target(longest + "c", 443)
    assert refused.value.status == 400


@pytest.mark.parametrize("host", ["a.test", "z.test", "localhost.test", "10.0.0.1"])
def test_other_hosts_are_not_loopback(host):
    assert not parse_target(host, 443).is_loopback


@pytest.mark.parametrize(
    ("network", "host", "address"),
    [
        (["*"], "localhost", "127.0.0.1"),
        (["*", "z.test"], "localhost", "127.0.0.1"),
        (["*", "localhost:8000"], "localhost", "127.0.0.1"),
        (["localhost"], "localhost", "10.0.0.1"),
        (["*", "localhost"], "a.test", "127.0.0.1"),
        (["*", "localhost"], "z.test", "127.0.0.1"),
    ],
)
def test_the_hosts_loopback_opens_only_to_localhost_on_its_listed_port(network, host, address):
    loopback = [ip_address("127.0.0.1")]
    assert (
        NetworkRules(SandboxPolicy(network=["localhost"])).dialable_addresses(Target("localhost", 443), loopback)
        == loopback
    )
    with pytest.raises(Refusal, match=f"resolves to {address},"):
        NetworkRules(SandboxPolicy(network=network)).dialable_addresses(Target(host, 443), [ip_address(address)])


@pytest.mark.parametrize("port", [22, 80, 8443])
def test_a_secrets_host_with_a_port_gets_it_on_that_port_alone(port):
    secret = {"from_env": "V", "hosts": [f"a.test:{port}"], "basic_user": "me"}
    reach = NetworkRules(SandboxPolicy(network=["a.test", f"a.test:{port}"], secrets={"T": secret}))
    assert reach.secrets_for(Target("a.test", port)) == ["T"]
    assert reach.secrets_for(Target("a.test", 443)) == []


@pytest.mark.parametrize(
    ("entry", "direct"),
    [
        ("*.a.test:22", [("*.a.test", (22,))]),
        ("127.0.0.2", [("127.0.0.2", (80, 443))]),
        ("127.0.0.0/8:22", [("127.0.0.1", (22,))]),
        ("127.0.0.0/8:8000", [("127.0.0.1", (8000,))]),
        ("127.0.0.0/31", []),
        ("10.0.0.1:8000", []),
    ],
)
def test_what_a_program_may_dial_without_the_proxy(entry, direct):
    assert NetworkRules(SandboxPolicy(network=[entry])).by_name() == direct


def test_the_spelling_of_loopback_that_has_a_secret_comes_first():
    secrets = {
        "OTHER": {"from_env": "V"},
        "T": {"from_env": "V", "hosts": ["127.0.0.1"], "basic_user": "me", "https": True, "url_from_env": "URL"},
    }
    policy = SandboxPolicy(network=["localhost", "127.0.0.1"], secrets=secrets, env={"URL": "http://127.0.0.1"})
    reach = NetworkRules(policy)
    assert [host for host, _ in reach.by_name()] == ["127.0.0.1", "localhost"]
    assert reach.is_plain_gateway(parse_target("127.0.0.1", 80))
    assert not reach.is_plain_gateway(parse_target("127.0.0.1", 443))


@pytest.mark.parametrize(("count", "is_quoted"), [(20, True), (21, False)])
def test_a_denial_quotes_only_a_short_list(count, is_quoted):
    reach = NetworkRules(SandboxPolicy(network=[f"n{number}.test" for number in range(count)]))
    with pytest.raises(Refusal, match=r"--allow-host a\.test ") as refused:
        reach.require(Target("a.test", 443))
    assert ("n0.test" in str(refused.value)) == is_quoted


def test_a_denial_names_the_address_that_would_have_been_dialled_first():
    private = [ip_address("10.0.0.1"), ip_address("10.0.0.2")]
    with pytest.raises(Refusal, match=r"--allow-host 10\.0\.0\.1 "):
        NetworkRules(SandboxPolicy(network=["a.test"])).dialable_addresses(Target("a.test", 443), private)
