"""Which code a trial measured."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("trials", sa.Column("code", sa.String(64), nullable=False, server_default=""))
