"""What has been released keeps working. To record additions, run `python tests/surface/facts.py`."""

import json

import pytest

from tests.surface import facts

RELEASED = json.loads(facts.RECORD.read_text())


@pytest.mark.parametrize("part", facts.PARTS)
def test_nothing_released_has_gone(part):
    assert len(RELEASED[part]) > 5
    assert facts.breaks(RELEASED[part], facts.current(part)) == []


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        ({"f": ["a=", "b=", "requires a"], "g": []}, []),
        ({"f": ["a="]}, []),
        ({}, ["f is gone"]),
        ({"f": ["requires a"]}, ["f lost a="]),
        ({"f": ["a=", "requires a", "requires b"]}, ["f now requires b"]),
    ],
)
def test_additions_pass_and_removals_fail(now, broken):
    assert facts.breaks({"f": ["a=", "requires a"]}, now) == broken
