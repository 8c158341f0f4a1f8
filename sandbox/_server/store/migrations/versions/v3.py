"""A place for encrypted variables. Only a server has the key, so it is `sealing` that moves them there."""

from alembic import op
from sqlalchemy import Column, Integer, LargeBinary

revision, down_revision = "3", "2"


def upgrade() -> None:
    op.add_column("sandboxes", Column("variables", LargeBinary))
    op.create_table(
        "encryption",
        Column("fingerprint", LargeBinary, primary_key=True),
        Column("is_erased", Integer, nullable=False),
    )
