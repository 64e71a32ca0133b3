"""An unlucky user: interrupted, killed, out of disk, or without the right to write."""

import ctypes
import json
import os
import random
import resource
import shutil
import signal
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

import tuner
from tests.support import ROOT, children_of, is_running, python, run_tuner, wait_until
from tuner.core.trial import Phase
from tuner.db.models import REVISION

DENSE = ["dense", "m=8", "n=64", "k=32", "--threads", "1"]
DROP_CAPABILITY, OVERRIDE_PERMISSIONS = 24, 1


def logged():
    return list(tuner.Log().all_trials())


def descendants(pid):
    with suppress(OSError):
        return [each for child in children_of(pid) for each in (child, *descendants(child))]
    return []


def obey_permissions():
    """Root does not, unless it gives that up."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(DROP_CAPABILITY, OVERRIDE_PERMISSIONS) == 0


def files_up_to(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def assert_refused(result, cause):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert cause in line


def test_ctrl_c_keeps_the_trials_prints_the_best_so_far_and_leaves_no_child():
    with python("-m", "tuner", "tune", *DENSE, "--time", "3m") as process:
        before = wait_until(lambda: logged()[11:] and logged())
        children = descendants(process.pid)
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate()
    assert process.returncode == 130
    assert "dense m=8 n=64 k=32" in stdout
    assert "Traceback" not in stderr
    assert logged()[: len(before)] == before
    assert children
    wait_until(lambda: not any(map(is_running, children)))


@pytest.mark.slow("tunes 20 times")
def test_kill_at_twenty_moments_loses_and_repeats_nothing(db):
    moments, before = random.Random(0), []
    for number in range(20):
        with python("-m", "tuner", "tune", *DENSE, "--time", "3m") as process:
            if number < 3:  # while the log is being made
                wait_until(db.exists)
            elif number % 3:
                wait_until(lambda known=before: len(logged()) > len(known))
            time.sleep(moments.uniform(0, 0.05 if number < 3 else 0.6))
            children = descendants(process.pid)
            process.kill()
        wait_until(lambda children=children: not any(map(is_running, children)))
        with closing(sqlite3.connect(db)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert logged()[: len(before)] == before
        before = logged()
    assert run_tuner("tune", *DENSE, "--trials", 5).returncode == 0
    configs = [json.dumps(t.config, sort_keys=True) for t in logged() if t.phase != Phase.FINAL]
    assert len(set(configs)) == len(configs) > 15


@pytest.mark.slow("starts many processes")
def test_full_disk_ends_tuning_with_one_line_and_keeps_the_log_whole(db):
    assert run_tuner("tune", *DENSE, "--trials", 2).returncode == 0
    before, trials = db.read_bytes(), logged()
    assert_refused(run_tuner("tune", *DENSE, preexec_fn=files_up_to(1024)), "the disk is full")
    assert (logged(), db.read_bytes()) == (trials, before)

    filling = run_tuner("tune", *DENSE, preexec_fn=files_up_to(len(before) + 8192))
    assert "the disk is full" in filling.stderr.splitlines()[-1]
    assert "dense m=8 n=64 k=32" in filling.stdout
    assert logged()[: len(trials)] == trials != logged()


def test_full_disk_leaves_the_previous_export(db, tmp_path):
    shutil.copy(ROOT / "tests" / "db" / "logs" / f"{REVISION}.sqlite", db)
    (path := tmp_path / "log.csv").write_text("earlier")
    assert_refused(run_tuner("log", "export", path, preexec_fn=files_up_to(1024)), "cannot write")
    assert (path.read_text(), sorted(tmp_path.iterdir())) == ("earlier", [path, db])
    with Path("/dev/full").open("w") as full:
        assert_refused(run_tuner("log", "list", "--json", stdout=full), "No space left")


@pytest.mark.slow("starts many processes")
@pytest.mark.parametrize("revision", ["0001", REVISION])
def test_read_only_log_answers_and_refuses_tuning(db, revision):
    shutil.copy(original := ROOT / "tests" / "db" / "logs" / f"{revision}.sqlite", db)
    db.chmod(0o444)
    (record,) = json.loads(run_tuner("log", "list", "--json", preexec_fn=obey_permissions).stdout)
    other = ["dense", "m=8", "n=128", "k=32", "--target", record["device"], "--record-misses"]
    found = run_tuner("best", *other, preexec_fn=obey_permissions)
    assert (found.returncode, "nearest record differs" in found.stdout) == (0, True)
    assert "warning: misses are not recorded" in found.stderr
    assert_refused(run_tuner("tune", *DENSE, preexec_fn=obey_permissions), "it is read-only")
    assert db.read_bytes() == original.read_bytes()
