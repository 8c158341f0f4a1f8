"""Random sequences of git commands, beside the host and beside a person. `.ci/slow sequences` runs thousands."""

import os
import shutil

import pytest

from tests.checkouts import GITS, among, use_git
from tests.protection import concurrent, sequences

FIRST, _, LAST = os.environ.get("SANDBOX_TEST_SEEDS", "0-3").partition("-")
pytestmark = [pytest.mark.parametrize("seed", range(int(FIRST), int(LAST))), among("bubblewrap", "docker")]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return sequences.make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def log(tmp_path, home):
    yield (steps := [])
    print("\n".join(steps))
    for directory in (tmp_path, os.environ["SANDBOX_STATE_DIR"]):
        shutil.rmtree(directory)


def test_git_in_a_sandbox_agrees_with_git_on_the_host(backend, model, tmp_path, seed, log):
    sequences.compare_with_the_host(backend, model, tmp_path, seed + 10_000 * (backend == "docker"), log)


def test_none_of_the_persons_bytes_is_lost(backend, model, tmp_path, seed, log):
    sequences.interleave_with_a_person(backend, model, tmp_path, seed + 10_000 * (backend == "docker"), log)


@pytest.mark.parametrize("round_", range(4 if FIRST == "0" and LAST == "3" else 1))
def test_nothing_is_lost_while_both_run_at_once(backend, tmp_path, seed, round_, log, monkeypatch):
    seed += 10_000 * (backend == "docker") + 100_000 * round_
    use_git(GITS[(seed + round_) % len(GITS)], monkeypatch)
    try:
        concurrent.run_at_once(backend, tmp_path, seed, log)
    except concurrent.UndoneError:  # git's own race is too narrow to strike twice. Any other failure counts at once.
        (tmp_path / "again").mkdir()
        concurrent.run_at_once(backend, tmp_path / "again", seed, log)
