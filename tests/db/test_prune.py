from datetime import UTC, datetime, timedelta

import tuner
from tests.support import make_trial
from tuner.core.job import Job

SMALL, LARGE = (tuner.Workload("dense", m=8, n=n, k=32) for n in (64, 128))


def test_prune_keeps_every_schedule_the_fastest_the_young_and_running_jobs(database, target):
    def trial(workload, seconds, days=9, **fields):
        created = datetime.now(UTC) - timedelta(days=days)
        return make_trial(workload, target, seconds, created=created, **fields)

    log = tuner.Log(database)
    log.add_device(target.device)
    job = log.jobs.add(Job(workloads=[], device=target.device.name, threads=1, trials=9))
    spare = [trial(SMALL, 3), trial(SMALL, None), trial(SMALL, 4)]
    kept = [trial(SMALL, 1), trial(SMALL, 2), trial(LARGE, 50), trial(SMALL, 7, days=0)]
    kept += [trial(SMALL, 0.1, invalidated=True), trial(SMALL, 6, cold_cache=True)]
    kept += [trial(SMALL, 8, job=job.id), slow_winner := trial(SMALL, 9)]
    log.add_trials([*spare, *kept[:-1]])
    log.settle([slow_winner], default=slow_winner)
    records = log.records()

    assert log.prune(keep=2, older_than=86400, dry_run=True) == 3
    assert log.prune(keep=2, older_than=86400) == 3
    assert list(log.all_trials()) == kept
    assert (log.prune(keep=0), log.records()) == (4, records)


def test_pruned_file_shrinks(db, target):
    log = tuner.Log()
    log.add_device(target.device)
    log.add_trials([make_trial(SMALL, target, 1 + number) for number in range(1000)])
    before = db.stat().st_size
    assert log.prune(keep=10) == 990
    assert db.stat().st_size < before / 4
