"""Finding jobs and schedules, on both databases."""

import dataclasses
from datetime import UTC, datetime

from sqlalchemy import MetaData, Table

import tuner
from tests.server.api import DENSE, Api
from tests.support import engine, store_winner
from tuner.core.job import Job
from tuner.db.rows import store_device
from tuner.db.schema import upgrade
from tuner.logs import open_log
from tuner.schedule import key_for
from tuner.templates.catalog import Catalog

CONV = {"op": "group_conv2d", "input": [1, 8, 12, 12], "out_channels": 8, "kernel": 3, "padding": 1}
WIDE = DENSE | {"m": 80}


def test_schedules_are_searched_filtered_and_sorted(api, database, target):
    job = api.submit(DENSE | {"name": "Éncoder 100%"}, DENSE | {"name": "twin"}, CONV, name="Net")
    with tuner.Log(database) as log:
        for day, (described, gain) in enumerate([(DENSE, 3), (CONV, 4), (WIDE, 2)], start=1):
            fields = {"created": datetime(2026, 1, day, tzinfo=UTC), "job": job * (gain > 2)}
            store_winner(log, tuner.Workload.from_dict(described), target, gain=gain, **fields)

    def gains(**query):
        page = api.read("/v1/schedules", **{"sort": "gain"} | query)
        assert page["total"] == len(page["schedules"])
        return [round(found["default_latency"] / found["latency"]) for found in page["schedules"]]

    assert (gains(), gains(sort="newest"), gains(sort="oldest")) == (
        [4, 3, 2],
        [2, 4, 3],
        [3, 4, 2],
    )
    assert (gains(op="dense"), gains(device="another")) == ([3, 2], [])
    for text, expected in {
        "DENSE": [3, 2],
        "dense m=8": [3],
        "bias=true threads=1": [3, 2],
        "threads=2": [],
        "stride=1 groups=1 layout=NCHW": [4],
        "dtype=float32 bias=false": [4],
        f"name=twin device={target.device.name}": [3],
        "input=1x8x12x12 kernel=3 padding=1": [4],
        "éNCODER": [3],
        "twin": [3],
        "net": [4, 3],
        "%": [3],
        "d_nse": [],
        "'; DROP TABLE jobs; -- \\ \0 m=00": [],
    }.items():
        assert gains(q=text) == expected, text
    outside, _, named = api.read("/v1/schedules", sort="newest")["schedules"]
    assert (outside["names"], outside["job"]) == ([], None)
    assert (set(named["names"]), named["job"]) == ({"Net", "twin", "Éncoder 100%"}, job)
    with open_log(str(api.base_url)) as remote, tuner.Log(database) as log:
        assert remote.records() == log.records()
    assert named["created"] == "2026-01-01T00:00:00+00:00"
    assert named["key"] == api.read(f"/v1/jobs/{job}")["results"][0]["key"]


def test_jobs_are_searched_filtered_sorted_and_paged(api, database):
    for name, workload, priority in [
        ("b", DENSE, 0),
        ("C", CONV, 5),
        ("a", WIDE, 0),
        ("d", WIDE, 0),
    ]:
        api.submit(workload, name=name, priority=priority)
    ids = {job["name"]: job["id"] for job in api.read("/v1/jobs")["jobs"]}
    with tuner.Log(database) as log:
        log.jobs.update(ids["b"], state="running")
        log.jobs.update(ids["d"], state="done")

    def names(**query):
        first = api.read("/v1/jobs", limit=3, **query)
        rest = first["next"] and api.read("/v1/jobs", cursor=first["next"], **query)["jobs"]
        return "".join(job["name"] for job in [*first["jobs"], *(rest or [])])

    assert [names(), names(running_first=True), names(state="queued")] == ["daCb", "baCd", "aC"]
    assert [names(sort=sort) for sort in ("oldest", "name", "priority")] == ["bCad", "abCd", "Cdab"]
    assert [names(q=q) for q in ("m=80", "group_conv", ids["a"][:8], "zz")] == ["da", "C", "a", ""]


def test_schedule_comes_with_the_default_and_each_knobs_meaning(api, database, target):
    workload, job = tuner.Workload.from_dict(DENSE), api.submit(name="mine")
    with tuner.Log(database) as log:
        winner = store_winner(log, workload, target, {"rows": 1})
    found, catalog = (
        api.read(f"/v1/schedules/{key_for(workload, target)}"),
        Catalog(workload, target),
    )
    assert (found["config"], found["default_config"]) == (winner.config, catalog.default)
    assert found["meanings"].keys() == winner.config.keys()
    assert found["meanings"]["rows"] == catalog.knobs[winner.config.template]["rows"].meaning
    assert [(each["id"], each["name"]) for each in found["jobs"]] == [(job, "mine")]
    assert api.get(f"/v1/schedules/{'0' * 32}").status_code == 404


def test_jobs_of_an_older_log_name_its_schedules(routes_only, database, target):
    old = dataclasses.asdict(
        Job(workloads=[{"name": "old"} | DENSE], device=target.device.name, threads=1)
    )
    with engine(database).begin() as connection:
        upgrade(connection, "0003")
        store_device(connection, target.device)
        table = Table("jobs", MetaData(), autoload_with=connection)
        connection.execute(table.insert(), {name: old[name] for name in old if name in table.c})
    with tuner.Log(database) as log:
        store_winner(log, tuner.Workload.from_dict(DENSE), target)
    with Api(routes_only(database)) as api:
        assert [found["names"] for found in api.read("/v1/schedules", q="old")["schedules"]] == [
            ["old"]
        ]
        assert [job["id"] for job in api.read("/v1/jobs", q="old")["jobs"]] == [old["id"]]
