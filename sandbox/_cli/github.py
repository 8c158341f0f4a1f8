"""Under GitHub Actions, keeps output from issuing workflow commands, and lists findings on the job's page."""

import fcntl
import os
import stat
import sys
import termios
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from .._base.text import printable

_MAX_LINES, _MAX_CHARACTERS = 100, 1000  # GitHub drops a summary of more than 1 MiB
_READ_SECONDS = 5.0


@contextmanager
def workflow_guard(sections: Mapping[str, Sequence[str]]) -> Iterator[None]:
    """`sections` has the summary's lines under each heading, and is read when the block ends."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        yield
        return
    token = os.urandom(16).hex()
    # The runner reads no regular file, and in one the command could find the token.
    streams = [stream for stream in (sys.stderr, sys.stdout) if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode)]
    _announce(streams, f"::stop-commands::{token}\n")
    try:
        yield
    finally:
        _announce(streams, "\n")  # the output may have ended inside a line
        _wait_until_read(streams)
        _announce(streams, f"::{token}::\n")
        for heading, findings in sections.items():
            _summarise(heading, findings)


def _announce(streams: Sequence[TextIO], line: str) -> None:
    for stream in streams:
        with suppress(OSError):
            stream.write(line)
            stream.flush()


def _wait_until_read(streams: Sequence[TextIO]) -> None:
    """The runner keeps one switch for both streams, so neither may resume while the other has output in its pipe."""
    deadline = time.monotonic() + _READ_SECONDS
    for stream in streams:
        with suppress(OSError):
            while any(fcntl.ioctl(stream, termios.FIONREAD, bytes(4))) and time.monotonic() < deadline:
                time.sleep(0.01)
    time.sleep(0.1)  # it acts on lines in batches, some time after reading them


def _summarise(heading: str, findings: Sequence[str]) -> None:
    if not findings or not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    import html

    counts = Counter(printable(each[:_MAX_CHARACTERS]).replace("\n", "\\n") for each in findings)
    lines = [text + (f" ({count} times)" if count > 1 else "") for text, count in counts.most_common(_MAX_LINES)]
    if len(counts) > _MAX_LINES:
        lines.append(f"and {len(counts) - _MAX_LINES} more")
    # Markdown means nothing inside a <pre> block, and escaped text cannot end the block.
    block = html.escape("\n".join(lines), quote=False)
    try:
        with open(path, "a", encoding="utf-8") as summary:
            summary.write(f"\n### {heading}\n\n<pre>\n{block}\n</pre>\n")
    except OSError as error:
        print(f"sandbox: cannot write the job summary {path!r}: {error.strerror}", file=sys.stderr)
