"""A job's name and model, and the names that jobs have given to workloads."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

from tuner.schedule import schedule_key

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("name", sa.Text, nullable=False, server_default=""))
    op.add_column("jobs", sa.Column("model", sa.JSON))
    labels = op.create_table(
        "labels",
        sa.Column("key", sa.String(32), primary_key=True),
        sa.Column("name", sa.String(200), primary_key=True),
        sa.Column("job", sa.String(64), primary_key=True),
        sa.Column("folded", sa.Text, nullable=False),
    )
    op.create_index("labels_by_job", "labels", ["job"])
    jobs = sa.table(
        "jobs", *map(sa.column, ["id", "device", "threads"]), sa.column("workloads", sa.JSON)
    )
    for job in op.get_bind().execute(sa.select(jobs)).all():
        op.bulk_insert(labels, [*{row["key"]: row for row in _labels(job)}.values()])


def _labels(job: Any) -> Iterator[dict[str, str]]:
    """A damaged job gives none."""
    is_sound = isinstance(job.workloads, list) and isinstance(job.threads, int)
    for workload in job.workloads if is_sound and isinstance(job.device, str) else ():
        if isinstance(workload, dict):
            name = str(workload.pop("name", ""))[:200]
            key = schedule_key(workload, job.device, job.threads)
            yield {"key": key, "name": name, "job": job.id, "folded": name.casefold()}
