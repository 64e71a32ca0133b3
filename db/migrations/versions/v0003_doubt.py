"""A trial's control time, and the means to undo a bad winner."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("trials", sa.Column("control", sa.Double))
    for table, flag in (("trials", "invalidated"), ("jobs", "remeasure")):
        op.add_column(table, sa.Column(flag, sa.Boolean, nullable=False, server_default=sa.false()))
