"""Entries that take something away from an allow-list."""

from ipaddress import ip_address

import pytest

from sandbox import PolicyError, SandboxPolicy
from sandbox._guardrails.network_rules import NetworkRules
from sandbox._guardrails.targets import Refusal, parse_target


def _passes(entries, destination, resolved):
    rules, target = NetworkRules(SandboxPolicy(network=entries)), parse_target(destination, 443)
    try:
        rules.require(target)
        return bool(rules.dialable_addresses(target, [ip_address(resolved)]))
    except Refusal:
        return False


@pytest.mark.parametrize(
    ("rules", "destination", "passes"),
    [
        ([], "a.test", True),
        (["!a.test"], "a.test", False),
        (["!a.test"], "b.test:8443", True),
        (["!b.test"], "b.test:8443", False),
        (["!a.test:80"], "a.test", True),
        (["!*"], "203.0.113.7", False),
        (["!203.0.113.0/28"], "a.test", False),
        (["!203.0.113.16/28"], "a.test", True),
        (["!203.0.113.0/28", "!!a.test"], "a.test", True),
        (["!!*.test", "!*"], "a.test", True),
        (["!*", "!!203.0.113.7"], "203.0.113.7", True),
        (["!*", "!!203.0.113.7"], "a.test", False),  # Looking the name up would already carry data out.
        (["!*", "!!example.com"], "example.com", False),
        (["!*", "!!*"], "a.test:22", False),
    ],
)
def test_a_denial_beats_the_list_and_an_exemption_allows_nothing(rules, destination, passes):
    assert _passes(["*.test", "b.test:8443", "203.0.113.0/24", *rules], destination, "203.0.113.7") == passes


@pytest.mark.parametrize("entry", ["!", "!!!a.test", "! a.test"])
def test_a_wrong_denial_is_refused(entry):
    with pytest.raises(PolicyError, match="is not a destination"):
        SandboxPolicy().replace(network=[entry])
