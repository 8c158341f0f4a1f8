"""Tenants' templates, and what the operator needs: decisions about tenants, usage, and events."""

from alembic import op
from sqlalchemy import JSON, Column, Double, Text

revision, down_revision = "4", "3"


def upgrade() -> None:
    op.create_table(
        "templates",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False, index=True),
        Column("name", Text, nullable=False),
        Column("created", Double, nullable=False),
        Column("details", JSON, nullable=False),
    )
    op.create_table(
        "tenants",
        Column("name", Text, primary_key=True),
        Column("stopped", Double),
        Column("limits", JSON, nullable=False, server_default="{}"),
    )
    op.create_table(
        "meters",
        Column("sandbox", Text, primary_key=True),
        Column("time", Double, nullable=False),
        Column("details", JSON, nullable=False),
    )
    op.create_table(
        "readings",
        Column("sandbox", Text, primary_key=True),
        Column("time", Double, primary_key=True, index=True),
        Column("tenant", Text, nullable=False),
        Column("seconds", Double, nullable=False),
        *(Column(name, Double) for name in ("cpu", "memory", "disk")),
    )
    amounts = ("running_seconds", "cpu_seconds", "memory_gib_seconds", "disk_gib_seconds")
    op.create_table(
        "usage",
        Column("sandbox", Text, primary_key=True),
        Column("hour", Double, primary_key=True, index=True),
        Column("tenant", Text, nullable=False),
        Column("policy", Text, nullable=False),
        Column("metadata", JSON, nullable=False),
        *(Column(name, Double, nullable=False) for name in amounts),
    )
    op.create_index("usage_by_tenant", "usage", ["tenant", "hour"])
    op.create_table(
        "events",
        Column("id", Text, primary_key=True),
        Column("time", Double, nullable=False, index=True),
        Column("tenant", Text, nullable=False),
        Column("kind", Text, nullable=False),
        Column("details", JSON, nullable=False),
    )
    op.create_index("events_by_tenant", "events", ["tenant", "kind", "time"])
