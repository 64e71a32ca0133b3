"""A trial's control time, a third cache mode, and the means to undo a bad winner."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("trials", sa.Column("control", sa.Double))
    for table, flag in (("trials", "invalidated"), ("jobs", "remeasure")):
        op.add_column(table, sa.Column(flag, sa.Boolean, nullable=False, server_default=sa.false()))
        _widen_cold_cache(table)


def _widen_cold_cache(table: str) -> None:
    """From a flag to JSON, through a new column: SQLite cannot change one's type."""
    op.add_column(table, sa.Column("cold", sa.JSON, nullable=False, server_default="false"))
    op.execute(f"UPDATE {table} SET cold = 'true' WHERE cold_cache")
    op.execute(f"ALTER TABLE {table} DROP COLUMN cold_cache")
    op.execute(f"ALTER TABLE {table} RENAME COLUMN cold TO cold_cache")
