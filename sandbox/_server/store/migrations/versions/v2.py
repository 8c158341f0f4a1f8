"""Replicas, the tokens of single sandboxes, and snapshots."""

from alembic import op
from sqlalchemy import JSON, Column, Double, Integer, LargeBinary, Text

revision, down_revision = "2", "1"


def upgrade() -> None:
    op.add_column("sandboxes", Column("details", JSON, nullable=False, server_default="{}"))
    op.add_column("sandboxes", Column("holder", Text))
    op.create_index("sandboxes_by_tenant", "sandboxes", ["tenant"])
    op.create_table(
        "sandbox_tokens",
        Column("digest", LargeBinary, primary_key=True),
        Column("sandbox", Text, nullable=False, index=True),
        Column("parent", Text, nullable=False),
    )
    op.create_table(
        "replicas",
        Column("id", Text, primary_key=True),
        Column("address", Text, nullable=False),
        Column("until", Double, nullable=False),
    )
    op.create_table(
        "snapshots",
        Column("id", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("tenant", "policy", "label", "sandbox")),
        Column("created", Double, nullable=False),
        Column("size", Double),
    )
    op.create_table(
        "snapshot_pieces",
        Column("snapshot", Text, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )
