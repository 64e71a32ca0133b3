"""The log's tables. Any change here needs a migration, and a new `REVISION`."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    TypeDecorator,
    false,
)

REVISION = "0005"


class Moment(TypeDecorator[datetime]):
    """SQLite keeps a time as text. Text that is none reads as None, and fails no whole query."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def result_processor(self, dialect: Dialect, coltype: Any) -> Callable[[Any], Any]:
        parse = super().result_processor(dialect, coltype)

        def read(cell: Any) -> Any:
            with suppress(TypeError, ValueError):
                return parse(cell) if parse else cell
            return None

        return read


metadata = MetaData()

devices = Table(
    "devices",
    metadata,
    Column("name", String(200), primary_key=True),
    Column("record", JSON, nullable=False),
)

trials = Table(
    "trials",
    metadata,
    # Order of arrival: the clocks of those who measure may disagree.
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("id", String(64), nullable=False, unique=True),
    Column("key", String(32), nullable=False),
    Column("workload", JSON, nullable=False),
    Column("device", String(200), ForeignKey("devices.name"), nullable=False),
    Column("threads", Integer, nullable=False),
    Column("config", JSON, nullable=False),
    Column("status", String(20), nullable=False),
    Column("phase", String(20), nullable=False),
    Column("latency", Double),
    Column("samples", JSON, nullable=False),
    Column("cold_cache", JSON, nullable=False),
    Column("report", JSON, nullable=False),
    Column("message", Text, nullable=False),
    Column("job", String(64), nullable=False),
    Column("worker", Text, nullable=False),
    Column("template_version", Integer, nullable=False),
    Column("compiler_version", Text, nullable=False),
    Column("driver_version", Text, nullable=False),
    Column("created", Moment, nullable=False),
    Column("control", Double),
    Column("invalidated", Boolean, nullable=False, server_default=false()),
    Column("code", String(64), nullable=False, server_default=""),
    Index("trials_by_key", "key", "number"),
    Index("trials_by_job", "job", "number"),
)

schedules = Table(
    "schedules",
    metadata,
    Column("key", String(32), primary_key=True),
    Column("op", String(200), nullable=False),
    Column("workload", JSON, nullable=False),
    Column("device", String(200), ForeignKey("devices.name"), nullable=False),
    Column("threads", Integer, nullable=False),
    Column("config", JSON, nullable=False),
    Column("latency", Double, nullable=False),
    Column("default_latency", Double),
    Column("trial", String(64), ForeignKey("trials.id"), nullable=False),
    Column("template", String(200), nullable=False),
    Column("template_version", Integer, nullable=False),
    Column("settled", Boolean, nullable=False),
    Index("schedules_by_op", "op"),
)

jobs = Table(
    "jobs",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("id", String(64), nullable=False, unique=True),
    Column("idempotency_key", String(200), unique=True),
    Column("workloads", JSON, nullable=False),
    Column("device", String(200), ForeignKey("devices.name"), nullable=False),
    Column("threads", Integer, nullable=False),
    Column("trials", Integer),
    Column("time_limit", Double),
    Column("priority", Integer, nullable=False),
    Column("strategy", String(64), nullable=False),
    Column("seed", BigInteger, nullable=False),
    Column("cold_cache", JSON, nullable=False),
    Column("state", String(20), nullable=False),
    Column("message", Text, nullable=False),
    Column("results", JSON, nullable=False),
    Column("created", Moment, nullable=False),
    Column("remeasure", Boolean, nullable=False, server_default=false()),
    Column("name", Text, nullable=False, server_default=""),
    Column("model", JSON(none_as_null=True)),
    Index("jobs_by_state", "state", "number"),
)

# What jobs have called the workload under each key: a schedule's own row has no name.
labels = Table(
    "labels",
    metadata,
    Column("key", String(32), primary_key=True),
    Column("name", String(200), primary_key=True),
    Column("job", String(64), primary_key=True),
    Column("folded", Text, nullable=False),  # for searching: SQLite folds the case of ASCII alone
    Index("labels_by_job", "job"),
)

misses = Table(
    "misses",
    metadata,
    Column("key", String(32), primary_key=True),
    Column("workload", JSON, nullable=False),
    Column("device", String(200), nullable=False),
    Column("threads", Integer, nullable=False),
    Column("asked", BigInteger, nullable=False),
    Column("last_asked", Moment, nullable=False),
)

runner = Table(
    "runner",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("holder", String(64), nullable=False),
    Column("expires", Double, nullable=False),
    Column("workers", JSON, nullable=False),
)
