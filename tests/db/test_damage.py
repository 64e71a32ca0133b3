"""A damaged row costs that row alone."""

import io
import sqlite3
import warnings
from contextlib import closing

import pytest

import tuner
from tests.support import make_trial

DAMAGED, SOUND, UNTUNED = (tuner.Workload("dense", m=m, n=16, k=8) for m in (8, 4, 7))
JUNK = ["'{oops'", "'[]'", "'{}'", "x'fffe00'", "cast(x'fffe' as text)", "-1"]


@pytest.fixture
def damage(db, target):
    """Overwrites a column of the first workload's rows in one table."""
    with tuner.Log() as log:
        log.add_device(target.device)
        for workload in (DAMAGED, SOUND):
            log.add_trial(make_trial(workload, target, 1.0, job="job"))
        log.add_misses([DAMAGED, UNTUNED], target)

    def overwrite(table, column, value):
        own = "1" if table == "devices" else "json_extract(workload, '$.m') = 8"
        with closing(sqlite3.connect(db)) as connection, connection:
            assert connection.execute(f"UPDATE {table} SET {column} = {value} WHERE {own}").rowcount

    return overwrite


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize("value", JUNK)
@pytest.mark.parametrize("column", ["config", "workload", "latency", "threads", "default_latency"])
def test_damaged_schedule_is_a_warning_and_a_miss_for_its_workload_alone(
    damage, target, column, value
):
    damage("schedules", column, value)
    with pytest.warns(tuner.TunerWarning, match=f"dense m=8 .*{column}.* is damaged"):
        assert tuner.best(DAMAGED, target).source != "exact"
    with warnings.catch_warnings(action="error"):
        assert tuner.best(SOUND, target).source == "exact"
        assert tuner.best(UNTUNED, target).reason.endswith("differs in m (4, not 7)")
    with pytest.warns(tuner.TunerWarning, match="passed over the schedule"):
        assert [record.workload for record in tuner.Log().records()] == [SOUND.identity()]


@pytest.mark.parametrize("value", ["'{oops'", "x'fffe00'", "'[null]'"])
@pytest.mark.parametrize("column", ["config", "workload", "samples", "status", "created", "report"])
def test_damaged_trial_is_passed_over_with_a_warning(damage, column, value):
    damage("trials", column, value)
    with pytest.warns(tuner.TunerWarning, match=f"trial 1 of the log, whose {column} is damaged"):
        assert tuner.export_log(io.StringIO()) == 1
    with pytest.warns(tuner.TunerWarning):
        assert [trial.workload for _, trial in tuner.Log().trial_page(1)] == [SOUND.identity()]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("config", "json_set(config, '$.rows', json('[1]'))"),
        ("config", """replace(config, '{', '{"x": NaN, ')"""),
        ("samples", "'[1e300]'"),
        ("report", """'{"registers": NaN}'"""),
        ("created", "'0001-01-01 00:00:00.000000'"),
        ("template_version", "-1"),
        ("threads", "-1"),
    ],
)
def test_trial_with_a_value_that_is_never_written_is_damaged(damage, column, value):
    damage("trials", column, value)
    with pytest.warns(tuner.TunerWarning, match=f"trial 1 of the log, whose .*{column}"):
        assert tuner.export_log(io.StringIO()) == 1


@pytest.mark.parametrize("rows", ["999", "json('[1]')"])
def test_schedule_with_a_knob_that_its_template_refuses_is_a_warning(damage, target, rows):
    damage("schedules", "config", f"json_set(config, '$.rows', {rows})")
    with pytest.warns(tuner.TunerWarning, match="dense m=8"):
        assert tuner.best(DAMAGED, target).source != "exact"


@pytest.mark.filterwarnings("ignore::tuner.TunerWarning")
def test_tuning_again_mends_the_schedule_and_the_device(damage, target):
    for table, column in (("schedules", "config"), ("trials", "config"), ("devices", "record")):
        damage(table, column, "'{oops'")
    assert tuner.best(UNTUNED, target).source == "default"
    result = tuner.tune(DAMAGED, target, trials=1)
    with warnings.catch_warnings(action="error"):
        assert tuner.best(DAMAGED, target, strict=True).trial == result.best.id
        assert tuner.Log().devices() == [target.device]


def test_damaged_miss_is_passed_over_with_a_warning(damage, target):
    damage("misses", "workload", "'{oops'")
    with pytest.warns(tuner.TunerWarning, match="passed over the miss"):
        assert tuner.Log().missed(target.device.name) == [(UNTUNED.identity(), 1)]
