"""Tokens and sandboxes. A SQLite file from before there were migrations has them already."""

from alembic import op
from sqlalchemy import Column, Double, Integer, LargeBinary, Text

revision, down_revision = "1", None


def upgrade() -> None:
    op.create_table(
        "tokens",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("created", Double, nullable=False),
        Column("revoked", Double),
        Column("digest", LargeBinary, nullable=False, unique=True),
        if_not_exists=True,
    )
    op.create_table(
        "sandboxes",
        Column("id", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("tenant", "policy")),
        *(Column(name, Double, nullable=False) for name in ("created", "expires")),
        *(Column(name, Integer, nullable=False) for name in ("fresh", "doomed")),
        if_not_exists=True,
    )
