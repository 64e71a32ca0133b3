"""A release's log, exports and lock file open whole, and still give its model a strict build."""

import io
import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import onnxruntime
import pytest
from sqlalchemy import MetaData, select

import tuner
from tests.release.models import TYPICAL
from tests.support import engine
from tuner.db.schema import upgrade
from tuner.runtime.cpu.host import host_runs

pytestmark = pytest.mark.filterwarnings("error::tuner.TunerWarning")


@pytest.fixture
def released_log(release, database):
    """The release's rows under the release's schema, in each kind of database."""
    if "://" not in database:
        return shutil.copy(release / "log.sqlite", database)
    with engine(f"file:{release / 'log.sqlite'}?mode=ro&uri=true").connect() as source:
        (tables := MetaData()).reflect(source)
        rows = {t.name: source.execute(select(t)).mappings().all() for t in tables.sorted_tables}
    with engine(database).begin() as connection:
        connection.exec_driver_sql("SET TIME ZONE 'UTC'")
        upgrade(connection, rows.pop("alembic_version")[0]["version_num"])
        (tables := MetaData()).reflect(connection)
        for name in rows:
            connection.execute(tables.tables[name].insert(), rows[name])
    return database


def assert_holds_the_released_trials(release, db):
    """Every column of every trial and schedule, as the release itself exported them."""
    tuner.export_log(exported := io.StringIO(), db=db)
    released = (release / "export.jsonl").read_text().splitlines()
    for line, present in zip(released, exported.getvalue().splitlines(), strict=True):
        columns = json.loads(line)
        del columns["format"]
        assert {name: json.loads(present)[name] for name in columns} == columns


def assert_builds_strictly(release, **source):
    lock = json.loads((release / "model.lock").read_text())
    device = tuner.Device.from_dict(lock["device"])
    if not host_runs(device.isa):
        pytest.skip(f"the release's kernels are for {device.isa}")
    path, target = release / "model.onnx", tuner.Target(device.name, lock["threads"])
    model = tuner.compile(path, target, shapes=TYPICAL, strict=True, **source)
    chosen = {entry.schedule.trial: entry.schedule for entry in model.report if entry.schedule}
    for pinned in lock["schedules"]:
        schedule = chosen[pinned["trial"]]
        assert pinned["config"].items() <= schedule.config.items()
        assert schedule.latency == pinned["latency"]
    image = np.random.default_rng(0).standard_normal((3, 3, 16, 16), np.float32)
    expected = onnxruntime.InferenceSession(path).run(None, {"image": image})
    np.testing.assert_allclose(model(image), expected, rtol=1e-4)


def test_log_opens_whole_and_gives_a_strict_build(release, released_log):
    assert_holds_the_released_trials(release, released_log)
    with closing(sqlite3.connect(f"file:{release / 'log.sqlite'}?mode=ro", uri=True)) as old:
        jobs = old.execute("SELECT id, state, results FROM jobs").fetchall()
        ((device, missed, threads),) = old.execute("SELECT device, workload, threads FROM misses")
    with tuner.Log(released_log) as log:
        assert log.missed(device) == [(json.loads(missed), threads)]
        for job, state, results in jobs:
            assert (log.jobs.get(job).state, log.jobs.get(job).results) == (
                state,
                json.loads(results),
            )
    assert_builds_strictly(release, db=released_log)


@pytest.mark.parametrize("name", ["export.jsonl", "export.csv"])
def test_export_imports_whole_and_gives_a_strict_build(release, name, db):
    tuner.import_log(release / name)
    assert_holds_the_released_trials(release, db)
    assert_builds_strictly(release, db=db)


def test_lock_file_gives_a_strict_build(release):
    assert_builds_strictly(release, lock=release / "model.lock")
