import contextlib
import json
import os
import pty

import pytest

import tuner
from tests.support import ROOT, python, run_python, run_tuner

DENSE = ["dense", "m=8", "n=32", "k=16", "--threads", "1"]


def as_json(*arguments):
    result = run_tuner(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow("starts many processes")
def test_what_tune_finds_the_other_commands_show():
    tuned = as_json("tune", *DENSE, "--trials", 3)
    assert as_json("best", *DENSE, "--strict")["config"] == tuned["config"]
    assert as_json("log", "list")[0]["latency"] == tuned["latency"]
    latest = as_json("log", "list", "--trials", "--limit", 2)
    assert [t["id"] for t in latest] == [t.id for t in tuner.Log().all_trials()][-2:]
    assert latest[-1]["phase"] == "final"
    assert as_json("log", "list", "--failed") == []
    knobs = as_json("show", *DENSE)["templates"][tuned["config"]["template"]]
    assert knobs.keys() == tuned["config"].keys() - {"template"}
    assert [device["name"] for device in as_json("devices")] == [tuned["device"]]
    assert "won the latest final round" in run_tuner("best", *DENSE).stdout
    assert "dense m=8 n=32 k=16" in run_tuner("log", "list").stdout
    assert tuned["device"] in run_tuner("devices").stdout


@pytest.mark.slow("starts many processes")
def test_show_prints_knobs_or_code():
    assert "rows of the register tile" in run_tuner("show", *DENSE).stdout
    assert "llvm.fmuladd" in run_tuner("show", *DENSE, "--code", "llvm").stdout
    assert "run:" in run_tuner("show", *DENSE, "--code", "asm").stdout


@pytest.mark.slow("starts many processes")
def test_summary_goes_to_stdout_and_names_stay_text():
    result = run_tuner("tune", *DENSE, "name=[red]a[/b]\x1b[2J", "--trials", 2)
    assert result.stdout.split()[:3] == ["workload", "default", "tuned"]
    assert "[red]a[/b]\\x1b[2J" in result.stdout
    assert "2 trials, no failures" in result.stderr


@pytest.mark.slow("starts many processes")
def test_terminal_gets_a_live_display():
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "100"}
    with python("-m", "tuner", "tune", *DENSE, "--trials", 3, stderr=theirs, env=environment):
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123
            while chunk := terminal.read(4096):
                screen += chunk
    assert all(word in screen for word in (b"searching", b"/3", b"best", b"failures", b" left"))


@pytest.mark.slow("starts many processes")
@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["tune", "dence", "m=1"], 2, "did you mean 'dense'"),
        (["tune", "dense", "m=1.5", "n=1", "k=1"], 2, "m: must be a whole number"),
        (["tune", "dense", "128"], 2, "expected field=value"),
        (["tune", "missing.json"], 2, "cannot read missing.json"),
        (["tune", *DENSE, "--time", "soon"], 2, "--time must be a time such as"),
        (["tune", *DENSE, "--threads", "0"], 2, "threads must be from 1"),
        (["tune", *DENSE, "--trials", "many"], 2, "--trials"),
        (["tune", *DENSE, "--trails", "3"], 2, "--trials"),
        (["show", *DENSE, "--code", "rust"], 2, "choose from llvm, asm"),
        (["best", *DENSE, "--db", "sqlite://host/x"], 2, "three slashes"),
        (["best", *DENSE, "--db", "x" * 300], 1, "cannot open the log"),
        (["best", "layers.json", "name=" + "x" * 300], 2, "is a file and not an op"),
        (["tune", *DENSE, "--detach"], 2, "need --server"),
        (["serve", "--host", "0.0.0.0"], 2, "set TUNER_TOKEN"),
        (["worker"], 2, "needs --broker"),
        (["worker", "--broker", "redis://:secret@localhost"], 2, "must be a URL such as amqps"),
        (["worker", "--broker", "amqp://localhost", "--cpus", "3-1"], 2, "--cpus must be a list"),
        (["best", *DENSE, "--strict"], 1, "no exact schedule"),
        (["best", *DENSE, "--db", __file__], 1, "not a database"),
    ],
)
def test_mistake_gets_one_line_and_its_exit_code(arguments, code, message):
    result = run_tuner(*arguments)
    assert (result.returncode, result.stdout) == (code, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line


@pytest.mark.slow("starts many processes")
def test_doctor_tunes_a_kernel_names_what_is_missing_and_makes_no_log(db):
    result = run_tuner("doctor", "--json", env={"CC": "no-such-cc"})
    found = {finding.pop("part"): finding for finding in json.loads(result.stdout)}
    assert [found[part]["state"] for part in ("tuner", "cpu", "log")] == ["ok"] * 3
    assert found["C libraries"]["state"] == "missing"
    assert "no-such-cc" in found["C libraries"]["detail"]
    assert (result.returncode, db.exists()) == (0, False)


def test_doctor_fails_for_a_log_that_cannot_be_read():
    result = run_tuner("doctor", "--db", __file__)
    assert result.returncode == 1
    assert "not a database" in next(line for line in result.stdout.splitlines() if "broken" in line)


def test_help_loads_no_heavy_library():
    script = (
        "import sys, tuner.cli.main; print({'numpy', 'sqlalchemy', 'llvmlite'} & {*sys.modules})"
    )
    assert run_python("-c", script).stdout == "set()\n"


@pytest.mark.slow("starts many processes")
def test_example_builds_from_the_log_in_a_second_process(db):
    layers = ROOT / "examples" / "layers.json"
    assert len(as_json("tune", layers, "--trials", 2)) == 3
    result = run_python(ROOT / "examples" / "build_from_log.py", layers, db)
    assert result.stdout.count("exact schedule") == 3, result.stderr
