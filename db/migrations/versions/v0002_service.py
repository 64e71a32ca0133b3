"""Jobs, misses and the runner's lease."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("id", sa.String(64), nullable=False, unique=True),
        sa.Column("idempotency_key", sa.String(200), unique=True),
        sa.Column("workloads", sa.JSON, nullable=False),
        sa.Column("device", sa.String(200), sa.ForeignKey("devices.name"), nullable=False),
        sa.Column("threads", sa.Integer, nullable=False),
        sa.Column("trials", sa.Integer),
        sa.Column("time_limit", sa.Double),
        sa.Column("priority", sa.Integer, nullable=False),
        sa.Column("strategy", sa.String(64), nullable=False),
        sa.Column("seed", sa.BigInteger, nullable=False),
        sa.Column("cold_cache", sa.Boolean, nullable=False),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("message", sa.Text, nullable=False),
        sa.Column("results", sa.JSON, nullable=False),
        sa.Column("created", sa.DateTime(timezone=True), nullable=False),
        sa.Index("jobs_by_state", "state", "number"),
    )
    op.create_table(
        "misses",
        sa.Column("key", sa.String(32), primary_key=True),
        sa.Column("workload", sa.JSON, nullable=False),
        sa.Column("device", sa.String(200), nullable=False),
        sa.Column("threads", sa.Integer, nullable=False),
        sa.Column("asked", sa.BigInteger, nullable=False),
        sa.Column("last_asked", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "runner",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("holder", sa.String(64), nullable=False),
        sa.Column("expires", sa.Double, nullable=False),
        sa.Column("workers", sa.JSON, nullable=False),
    )
