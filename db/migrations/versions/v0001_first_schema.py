"""Devices, trials and schedules."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "devices",
        sa.Column("name", sa.String(200), primary_key=True),
        sa.Column("record", sa.JSON, nullable=False),
    )
    op.create_table(
        "trials",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.String(64), nullable=False, unique=True),
        sa.Column("key", sa.String(32), nullable=False),
        sa.Column("workload", sa.JSON, nullable=False),
        sa.Column("device", sa.String(200), sa.ForeignKey("devices.name"), nullable=False),
        sa.Column("threads", sa.Integer, nullable=False),
        sa.Column("config", sa.JSON, nullable=False),
        sa.Column("status", sa.String(20), nullable=False),
        sa.Column("phase", sa.String(20), nullable=False),
        sa.Column("latency", sa.Double),
        sa.Column("samples", sa.JSON, nullable=False),
        sa.Column("cold_cache", sa.Boolean, nullable=False),
        sa.Column("report", sa.JSON, nullable=False),
        sa.Column("message", sa.Text, nullable=False),
        sa.Column("job", sa.String(64), nullable=False),
        sa.Column("worker", sa.Text, nullable=False),
        sa.Column("template_version", sa.Integer, nullable=False),
        sa.Column("compiler_version", sa.Text, nullable=False),
        sa.Column("driver_version", sa.Text, nullable=False),
        sa.Column("created", sa.DateTime(timezone=True), nullable=False),
        sa.Index("trials_by_key", "key", "number"),
        sa.Index("trials_by_job", "job", "number"),
    )
    op.create_table(
        "schedules",
        sa.Column("key", sa.String(32), primary_key=True),
        sa.Column("op", sa.String(200), nullable=False),
        sa.Column("workload", sa.JSON, nullable=False),
        sa.Column("device", sa.String(200), sa.ForeignKey("devices.name"), nullable=False),
        sa.Column("threads", sa.Integer, nullable=False),
        sa.Column("config", sa.JSON, nullable=False),
        sa.Column("latency", sa.Double, nullable=False),
        sa.Column("default_latency", sa.Double),
        sa.Column("trial", sa.String(64), sa.ForeignKey("trials.id"), nullable=False),
        sa.Column("template", sa.String(200), nullable=False),
        sa.Column("template_version", sa.Integer, nullable=False),
        sa.Column("settled", sa.Boolean, nullable=False),
        sa.Index("schedules_by_op", "op"),
    )
