"""Connections to PostgreSQL that also work through a pooler.

PgBouncer hands each transaction to any of its connections, and refuses settings in the start-up message. So nothing
here is kept in a session: there are no prepared statements, and a statement's deadline is kept on this side.
"""

import threading
from contextlib import suppress
from typing import Any, Self

import psycopg
from sqlalchemy import URL, Engine, create_engine

_STATEMENT_SECONDS = 15
_DEFAULTS = {"connect_timeout": "3", "tcp_user_timeout": "3000", "client_encoding": "utf8"}


class _TimedCursor(psycopg.Cursor[Any]):
    def execute(self, *arguments: Any, **options: Any) -> Self:
        deadline = threading.Timer(_STATEMENT_SECONDS, self._cancel)
        deadline.start()
        try:
            return super().execute(*arguments, **options)
        finally:
            deadline.cancel()

    def _cancel(self) -> None:
        with suppress(psycopg.Error):  # a connection that has broken ends the statement by itself
            self.connection.cancel_safe(timeout=3)


def engine_for(url: URL) -> Engine:
    return create_engine(
        url.set(drivername="postgresql+psycopg", query=_DEFAULTS | dict(url.query)),
        connect_args={"prepare_threshold": None, "cursor_factory": _TimedCursor},
        isolation_level="AUTOCOMMIT",
        pool_pre_ping=True,
        pool_size=10,
        pool_timeout=5,
    )
