"""Alembic's scripts. One that was released is never changed."""
