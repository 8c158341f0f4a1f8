import json
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandbox._base.errors import BackendError
from sandbox._guardrails.audit import AuditLog
from sandbox._guardrails.audit_chain import MAX_RECORD_BYTES, verify
from sandbox._guardrails.redaction import Redactor

SAMPLE = Path(__file__).parents[1] / "samples" / "audit-v1.jsonl"


def write(path, *events, **fields):
    log = AuditLog(str(path), Redactor({"T": "made-up-token"}))
    try:
        for event in events:
            log.record(event, **fields)
    finally:
        log.close()


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def log(tmp_path):
    write(path := tmp_path / "logs" / "audit.jsonl", "start", "call", "result", "stop")
    return path


def test_a_new_log_is_private_and_verifies(log):
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    assert verify(str(log)) == ((4, records(log)[-1]["hash"]), None, None)


@pytest.mark.parametrize(
    ("order", "fault"),
    [
        ([0, 2, 3], "line 2 holds record 3"),
        ([1, 2, 3], "line 1 holds"),
        ([0, 2, 1, 3], "reordered"),
        ([0, 0], "line 2"),
    ],
)
def test_removed_and_reordered_records_are_found(log, order, fault):
    lines = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join(lines[index] for index in order))
    assert fault in verify(str(log)).fault


def test_every_changed_byte_is_found(log):
    original = log.read_bytes()
    for place in range(len(original)):
        log.write_bytes(original[:place] + bytes([original[place] ^ 1]) + original[place + 1 :])
        assert verify(str(log)).fault or original[place:] == b"\n", place


def test_a_removed_end_is_found_by_the_hash_kept_elsewhere(log):
    kept = verify(str(log)).last.hash
    original = log.read_bytes().splitlines(keepends=True)
    write(log, "start")
    assert verify(str(log), kept).fault is None
    log.write_bytes(b"".join(original[:3]))
    assert "the end was removed" in verify(str(log), kept).fault


def test_a_line_torn_anywhere_is_no_fault_and_the_log_goes_on(log):
    *whole, last = log.read_bytes().splitlines(keepends=True)
    for torn in [*(last[:length] for length in range(1, len(last) - 1)), bytes(100)]:
        log.write_bytes(b"".join(whole) + torn)
        assert verify(str(log))[1:] == (None, 4)
        write(log, "start")
        assert verify(str(log))[1:] == (None, None)
        assert [(each["event"], each.get("text")) for each in records(log)[3:]] == [
            ("torn", torn.decode()),
            ("start", None),
        ]


@pytest.mark.parametrize(
    "resave", [lambda d: d.replace(b"\n", b"\r\n"), lambda d: b"\xef\xbb\xbf" + d, lambda d: d + b"\n\n", bytes.rstrip]
)
def test_a_log_that_an_editor_saved_verifies_and_goes_on(log, resave):
    before = verify(str(log))
    log.write_bytes(resave(log.read_bytes()))
    assert verify(str(log)) == before
    write(log, "start")
    assert verify(str(log), before.last.hash).last.number == 5


@pytest.mark.parametrize("content", [b"my notes", b"my notes\n", b'{"version":1,"name":"mine"}', b'notes\n{"version":'])
def test_another_file_is_refused_and_left_alone(tmp_path, content):
    (path := tmp_path / "notes").write_bytes(content)
    with pytest.raises(BackendError, match="not an audit record") as caught:
        write(path, "start")
    assert (caught.value.code, path.read_bytes()) == ("audit_failed", content)


def test_a_full_disk_is_an_error_and_leaves_no_torn_line(log):
    script = f"""
import resource, signal
from sandbox._guardrails.audit import AuditLog, Redactor
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, ({log.stat().st_size + 20},) * 2)
AuditLog({str(log)!r}, Redactor({{}})).record("call")
"""
    before = log.read_bytes()
    assert (
        "Cannot write the audit log"
        in subprocess.run([sys.executable, "-Bc", script], capture_output=True, text=True).stderr
    )
    assert log.read_bytes() == before


def test_writers_share_one_chain(log):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: write(log, *["call"] * 100), range(4)))
    assert verify(str(log)).last.number == 404
    assert len({each["sandbox"] for each in records(log)}) == 5


def test_a_rotated_log_starts_a_new_chain(log):
    writer = AuditLog(str(log), Redactor({}))
    writer.record("call")
    old = log.rename(log.with_suffix(".1"))
    writer.record("result")
    writer.close()
    assert (verify(str(old)).last.number, verify(str(log)).last.number) == (5, 1)


def test_any_value_is_recorded_redacted_and_bounded(log):
    deep = []
    for _ in range(5000):
        deep = [deep]
    write(log, "call", odd=[float("nan"), b"made-up-token", "\ud800\n", deep], long="made-up-token" * 300_000)
    write(log, "call", wide={str(key): "é" * 100 for key in range(20_000)}, tool="kept")
    write(log, "stop")
    assert b"made-up" not in log.read_bytes() and b"NaN" not in log.read_bytes()
    assert max(map(len, log.read_bytes().splitlines())) < MAX_RECORD_BYTES
    assert records(log)[5]["tool"] == "kept"
    assert verify(str(log)).last.number == 7


def test_a_log_of_version_1_still_verifies():
    assert verify(str(SAMPLE)) == ((6, "5e1d36cc0a2d92436d7e6bdd450b372d7867466c41318c1697dd12fc7ad52f51"), None, None)
