"""How the proxy's decisions reach the audit log."""

import fcntl

import anyio
import pytest

from sandbox._commands import egress
from sandbox._commands.journal import Journal
from sandbox._guardrails import audit_chain
from sandbox._guardrails.redaction import Redactor
from sandbox._guardrails.reporting import Decision


@pytest.mark.anyio
async def test_a_locked_log_holds_up_a_connection_and_not_the_event_loop(tmp_path):
    log = tmp_path / "audit.jsonl"
    journal = Journal(Redactor({}), str(log))
    egress._decisions_on_connection.set([])

    async def unlock(other_writer):
        assert log.read_bytes() == b""
        fcntl.flock(other_writer, fcntl.LOCK_UN)

    with log.open("w") as other_writer:
        fcntl.flock(other_writer, fcntl.LOCK_EX)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(unlock, other_writer)  # It runs only if the wait lets other tasks run.
            await egress._record_decision(journal, Decision("a.test", 443, allowed=True))
    journal.close()
    assert [line.record.fields["host"] for line in audit_chain.read(str(log))] == ["a.test"]
