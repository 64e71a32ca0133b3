import csv
import json
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tuner
from tests.support import ROOT, cpu_with, make_trial, run_tuner
from tuner.core.trial import Phase

SMALL, LARGE = (tuner.Workload("dense", m=8, n=n, k=32) for n in (64, 128))
TARGET = cpu_with("sse2")


def trial(seconds, rows=1, day=0, workload=SMALL, **fields):
    created = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day)
    return make_trial(workload, TARGET, seconds, {"rows": rows}, created=created, **fields)


def log_of(address, *trials, final=None):
    log = tuner.Log(address)
    log.add_device(TARGET.device)
    log.add_trials(trials)
    if final:
        log.settle([final], default=final)
    return log


def contents(log):
    return log.devices(), list(log.all_trials()), log.records()


@pytest.fixture
def source(tmp_path):
    return log_of(
        tmp_path / "source.db",
        trial(1e-6, control=1.25e-6, cold_cache="weights", report={"registers": 40.0}),
        trial(None, 2, message="first line\nsecond; café, " + "long " * 500),
        trial(1e-9, 3, invalidated=True, cold_cache=True),
        trial(0.5, workload=LARGE),
        final=trial(3e-6, 4, day=1, phase=Phase.FINAL),
    )


@pytest.mark.parametrize("name", ["log.jsonl", "log.csv"])
def test_log_moves_whole_there_and_back_and_twice_adds_nothing(source, database, tmp_path, name):
    path, back = tmp_path / name, tuner.Log(tmp_path / "back.db")
    assert tuner.export_log(path, db=source) == 5
    assert vars(tuner.import_log(path, db=database)) == {"new": 5, "known": 0, "schedules": 2}
    assert vars(tuner.import_log(path, db=database)) == {"new": 0, "known": 5, "schedules": 0}
    tuner.export_log(path, db=database)
    tuner.import_log(path, db=back)
    assert contents(back) == contents(source)


@pytest.mark.slow("tunes for seconds")
@settings(max_examples=60)
@given(
    st.text(st.characters(exclude_characters="\0\ufeff", exclude_categories=["Cs"]), max_size=9)
    | st.sampled_from(["=1+1", "@SUM(A1)", "-2", "+2", "\t=A1", "1e5", "007", "'a'", "true", "a "])
)
def test_text_stays_text_in_a_spreadsheet_and_comes_back(source, tmp_path, text):
    source.add_trial(added := trial(None, message=text, worker=text))
    tuner.export_log(path := tmp_path / "log.csv", db=source)
    with path.open(encoding="utf-8-sig", newline="") as file:
        cell = [*csv.DictReader(file)][-1]["message"]
    assert cell[:1] in ("", "'") or (cell[0].isalnum() and not cell.isdecimal())
    tuner.import_log(path, db=(log := tuner.Log()))
    assert log.latest_trials(1) == [added]


def test_export_that_a_spreadsheet_has_sorted_and_saved_is_imported(source, tmp_path):
    tuner.export_log(path := tmp_path / "log.csv", db=source)
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    for row in rows:
        row[:] = [c.upper() if c in ("true", "false") else c for c in row]
        row[header.index("control")] = row[header.index("control")].replace(".", ",")
    with path.open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Our trials"], header, *reversed(rows)])
    tuner.import_log(path, db=(log := tuner.Log()))
    assert [*log.all_trials()][::-1] == [*source.all_trials()]
    assert log.records() == source.records()


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(
    ("later", "winner"),
    [
        ({"seconds": 9.0, "phase": Phase.FINAL}, 2),
        ({"seconds": 9.0}, 1),
        ({"seconds": 1.0}, 2),
    ],
)
def test_merged_winner_is_the_same_in_either_order(tmp_path, later, winner, flip):
    second = trial(rows=2, day=1, **later)
    logs = [
        log_of(tmp_path / "a.db", final=trial(5.0, phase=Phase.FINAL)),
        log_of(tmp_path / "b.db", final=second)
        if second.phase == Phase.FINAL
        else log_of(tmp_path / "b.db", second),
    ]
    giver, taker = logs[::-1] if flip else logs
    tuner.export_log(tmp_path / "log.jsonl", db=giver)
    tuner.import_log(tmp_path / "log.jsonl", db=taker)
    assert [record.config.rows for record in taker.records()] == [winner]


@pytest.mark.parametrize("doubt", ["invalidated", "crashed"])
def test_old_export_does_not_bring_a_bad_winner_back(database, tmp_path, doubt):
    log = log_of(database, trial(1.0, job="bad"))
    tuner.export_log(tmp_path / "old.jsonl", db=log)
    if doubt == "invalidated":
        log.invalidate(job="bad")
    else:
        log.settle([failed := trial(None, day=1, phase=Phase.FINAL)], default=failed)
    log.prune(keep=0)
    tuner.import_log(tmp_path / "old.jsonl", db=log)
    assert log.records() == []


def test_failure_in_another_logs_final_round_unseats_the_winner(database, tmp_path):
    ours = log_of(database, trial(1.0, job="a"))
    theirs = log_of(tmp_path / "b.db", final=trial(None, day=1, phase=Phase.FINAL, job="b"))
    tuner.export_log(tmp_path / "log.jsonl", db=theirs)
    tuner.import_log(tmp_path / "log.jsonl", db=ours)
    assert ours.records() == []


def test_export_without_its_winners_row_still_gives_a_schedule(source, tmp_path):
    tuner.export_log(path := tmp_path / "log.jsonl", db=source)
    path.write_text(path.read_text().splitlines()[0])
    assert tuner.import_log(path).schedules == 1
    assert [record.latency for record in tuner.Log().records()] == [1e-6]


def test_invalidation_travels_with_an_export(tmp_path):
    trials = [trial(1.0, job="bad"), trial(2.0, 2)]
    ours, theirs = (log_of(tmp_path / name, *trials) for name in ("a.db", "b.db"))
    theirs.invalidate(job="bad")
    tuner.export_log(tmp_path / "log.jsonl", db=theirs)
    tuner.import_log(tmp_path / "log.jsonl", db=ours)
    assert contents(ours) == contents(theirs)


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "newer tuner"),
        ({"threads": 0}, "threads: "),
        ({"mesage": ""}, "did you mean 'message'"),
        ({"device": "other"}, "device: its hardware is named"),
        ({"workload": {"op": "dense", "m": 1}}, "workload: n: is required"),
        ({"status": "crash", "best": "settled"}, "only a verified trial"),
    ],
)
def test_bad_row_is_named_and_nothing_is_imported(source, database, tmp_path, change, message):
    tuner.export_log(path := tmp_path / "log.jsonl", db=source)
    row = json.loads(path.read_text().splitlines()[0])
    rows = [*(row | {"id": uuid.uuid4().hex} for _ in range(600)), row | change]
    path.write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(tuner.InputError, match=f"log.jsonl, line 601: .*{message}"):
        tuner.import_log(path, db=database)
    assert contents(tuner.Log(database)) == ([], [], [])


def test_empty_file_is_no_export(tmp_path, db):
    (tmp_path / "log.jsonl").touch()
    with pytest.raises(tuner.InputError, match="holds no trials"):
        tuner.import_log(tmp_path / "log.jsonl")
    assert not db.exists()


def test_export_overwrites_no_log(source):
    with pytest.raises(tuner.InputError, match="must not overwrite"):
        tuner.export_log(source.location, db=source)
    assert len(source.records()) == 2


@pytest.mark.slow("starts many processes")
def test_commands_pipe_one_log_into_another_and_prune_it(source, tmp_path):
    (path := tmp_path / "piped").write_text(
        run_tuner("log", "export", "--db", source.location).stdout
    )
    with path.open() as piped:
        assert "5 new trials and 2 schedules" in run_tuner("log", "import", "-", stdin=piped).stdout
    assert (
        run_tuner("log", "prune", "--keep", 0, "--older-than", "1d").stdout == "pruned 2 trials\n"
    )
    assert tuner.Log().records() == source.records()


@pytest.mark.parametrize("name", [f"export-{n}.{k}" for n in (1, 2) for k in ("jsonl", "csv")])
def test_export_of_each_format_version_is_imported(name):
    tuner.import_log(ROOT / "tests" / "files" / name, db=(log := tuner.Log()))
    assert contents(log)[2][0].settled
    assert len(contents(log)[1]) == 6


@pytest.mark.parametrize(
    "claim", [{"samples": (1e-15,)}, {"knobs": {"rows": 999}}, {"template_version": 999}]
)
def test_winner_that_cannot_be_vouched_for_displaces_none_on_import(claim, target, tmp_path):
    workload, file = tuner.Workload("dense", m=8, n=64, k=32), tmp_path / "other.jsonl"
    with tuner.Log() as ours, tuner.Log(tmp_path / "other.db") as theirs:
        tuned, doubtful = (
            make_trial(workload, target, 1e-3),
            make_trial(workload, target, 1e-4, **claim),
        )
        for log, trial in ((ours, tuned), (theirs, doubtful)):
            log.add_device(target.device)
            log.settle([trial], default=trial)
        tuner.export_log(file, db=theirs)
        with pytest.warns(tuner.TunerWarning, match="does not replace the schedule"):
            assert tuner.import_log(file, db=ours).new == 1
    assert tuner.best(workload, target, strict=True).trial == tuned.id


@pytest.mark.filterwarnings("ignore::tuner.TunerWarning")
def test_imported_trial_of_other_code_never_counts_but_a_known_one_is_left_alone(target, tmp_path):
    workload, file = tuner.Workload("dense", m=8, n=64, k=32), tmp_path / "other.jsonl"
    known = make_trial(workload, target, 1.0, template_version=0)
    tuned = make_trial(workload, target, 1e-3)
    crash = make_trial(workload, target, None, template_version=999, phase=Phase.FINAL)
    faster = make_trial(workload, target, 1e-4, template_version=999)
    with tuner.Log() as ours, tuner.Log(tmp_path / "other.db") as theirs:
        for log, trials in ((ours, [known, tuned]), (theirs, [known, crash, faster])):
            log.add_device(target.device)
            log.add_trials(trials)
        tuner.export_log(file, db=theirs)
        tuner.import_log(file, db=ours)
        assert {t.id for t in ours.all_trials() if t.invalidated} == {crash.id, faster.id}
    assert tuner.best(workload, target, strict=True).trial == tuned.id
