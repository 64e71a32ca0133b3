"""Which config a call gets: what results belong to, and what stands in where there are none."""

import json
import shutil
import time

import numpy as np
import pytest

import tuner
from tests.support import ROOT, run_python, run_tuner
from tests.user_code.kernels import DELAYS, SCALE, trial_count, vectors

PLUGIN = ROOT / "examples" / "kernels" / "plugin.py"


def sleeper(**options):
    """Its best tile is the array's length. With `tell`, it returns the tile that it got."""

    @tuner.autotune(knobs={"tile": [1, 8, 16, 32]}, **options)
    def kernel(x, tell=False, step=0, *, tile):
        time.sleep(0 if tile == len(x) else 0.002)
        return tile if tell else x + step

    return kernel


def test_an_untuned_size_takes_the_nearest_config_that_is_valid_there_and_nothing_is_measured():
    kernel = sleeper(valid=lambda c, x: len(x) % c.tile == 0, key=["x"])
    assert (kernel.best(np.ones(64)).source, kernel(np.ones(64), True)) == ("default", 1)
    for size in (8, 32):
        kernel.tune(np.ones(size))
    measured = trial_count()
    assert [kernel(np.ones(size), True) for size in (32, 64, 40, 41)] == [32, 32, 8, 1]
    schedule = kernel.best(np.ones(40))
    assert (schedule.source, schedule.origin.workload["x"]) == ("transferred", 8)
    with pytest.raises(tuner.NoScheduleError):
        kernel.best(np.ones(40), strict=True)
    assert trial_count() == measured


def test_the_key_is_shapes_dtypes_and_scalars_unless_it_is_narrowed():
    x = np.ones(8)
    whole, narrow = sleeper(), sleeper(key=lambda x: len(x) > 4, name="narrow")
    whole.tune(x, step=1), narrow.tune(x, step=1)
    calls = [(x, False, 1), (x, False, np.float32(1)), (x, False, 2), (x.astype("f4"), False, 1)]
    assert [whole.best(*call).source for call in calls] == ["exact"] * 2 + ["transferred"] * 2
    assert [narrow.best(*call).source for call in calls] == ["exact"] * 4
    assert whole.best(np.ones(16)[::2], step=1).source == "transferred"
    assert narrow.best(np.ones(3)).source == "transferred"


def test_a_number_outside_the_key_costs_no_look_up_but_is_still_checked_for_validity(monkeypatch):
    kernel = sleeper(key=["x"], valid=lambda c, step: step >= 0 or c.tile == 1)
    kernel.tune(x := np.ones(8))
    assert kernel(x, True, 0) == 8
    with monkeypatch.context() as patch:
        patch.setattr(tuner.Log, "find", None)
        assert [kernel(x, True, step) for step in range(5)] == [8] * 5
    assert kernel(x, True, -1) == 1


def test_a_call_tunes_only_if_the_declaration_asks():
    kernel = sleeper(tune_on_miss=20, key=["x"])
    kernel(x := np.ones(16))
    measured = trial_count()
    assert (kernel(x, True), kernel.best(x).source, trial_count()) == (16, "exact", measured)


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize("edit", ["source", "header", "nested header", "flags", "knob names"])
def test_after_an_edit_the_old_best_is_tried_first_and_is_never_exact(source, tmp_path, edit):
    source("#if DELAY\n#include <deep.h>\n#endif\n", "near.h"), source("", "include/deep.h")
    path, knobs = source(f'#include "near.h"{SCALE}'), {"DELAY": [4000, 3000, 2000, 0]}
    flags = ["-I", tmp_path / "include"]
    old = tuner.from_source(path, "scale", knobs, flags=flags, outputs=[0])
    old.tune(*vectors())
    if name := {"source": "kernel.c", "header": "near.h", "nested header": "include/deep.h"}.get(
        edit
    ):
        (tmp_path / name).write_text((tmp_path / name).read_text() + "\ntypedef int edited;\n")
        assert old.best(*vectors()).source == "transferred"
    flags += ["-O1"] * (edit == "flags")
    knobs |= {"MORE": ["-g"]} if edit == "knob names" else {}
    new = tuner.from_source(path, "scale", knobs, flags=flags, outputs=[0])
    schedule = new.best(*vectors())
    assert (schedule.source, schedule.config["DELAY"], schedule.latency) == ("transferred", 0, None)
    before = trial_count()
    new.tune(*vectors(), trials=1)
    assert list(tuner.Log().all_trials())[before].config["DELAY"] == 0
    assert new.best(*vectors()).source == "exact"


def test_a_file_that_a_macro_names_is_source_only_if_a_macro_is_included(source):
    named, knobs = source("", "named.h"), {"NAME": ['"named.h"']}
    kernels = [
        tuner.from_source(source(f"{line}\nint f(void);", name), "f", knobs)
        for name, line in [
            ("a.c", "#include NAME"),
            ("b.c", '#define DATA "named.h"\n#define USED NAME'),
        ]
    ]
    before = [kernel.best().workload for kernel in kernels]
    named.write_text("int edited;")
    assert [k.best().workload == old for k, old in zip(kernels, before, strict=True)] == [
        False,
        True,
    ]


def test_of_many_edits_the_latest_ones_best_is_the_old_best():
    def edited(best):
        def kernel(x, *, tile):
            time.sleep(0 if tile == best else 0.002)
            return x

        return tuner.autotune({"tile": [1, 2, 3]})(kernel)

    for best in (2, 3):
        edited(best).tune(np.ones(1))
        assert edited(9).best(np.ones(1)).config == {"tile": best}


@pytest.mark.slow("tunes for seconds")
def test_results_outlive_a_move_other_line_ends_and_more_values_for_a_knob(source, tmp_path):
    source("", "a/include/h.h")
    path = source(f"#include <h.h>{SCALE}", "a/kernel.c")
    tuner.from_source(path, "scale", DELAYS, flags=[f"-I{tmp_path}/a/include"]).tune(*vectors())
    shutil.move(tmp_path / "a", tmp_path / "b")
    (path := tmp_path / "b" / "kernel.c").write_text(path.read_text(), newline="\r\n")
    more = {"DELAY": [5000, *DELAYS["DELAY"]]}
    moved = tuner.from_source(path, "scale", more, flags=[f"-I{tmp_path}/b/include"])
    assert moved.best(*vectors()).source == "exact"
    assert moved.tune(*vectors()).trials == 1


def test_an_edit_during_tuning_stops_the_run(source):
    path = source(SCALE)
    scale = tuner.from_source(path, "scale", {"DELAY": range(100)}, outputs=[0])

    def edit(result):
        if result.trials == 1:
            path.write_text(SCALE + "int edited;")

    with pytest.raises(tuner.TuningError, match="it has been edited"):
        scale.tune(*vectors(), progress=edit)


SCRIPT = """
import sys, time, numpy as np, tuner, helpers
OFFSET = 1
@tuner.autotune(knobs={"tile": [1, 2]})
def kernel(x, *, tile):
    time.sleep(0.002 * (tile == 1))  # a comment
    return helpers.double(x) + OFFSET
if sys.argv[1:]:
    kernel.tune(np.ones(4))
schedule = kernel.best(np.ones(4))
print(schedule.source, schedule.config["tile"], kernel(np.ones(4))[0], "xgboost" in sys.modules)
"""


@pytest.mark.slow("starts many processes")
def test_a_second_process_gets_the_config_until_the_function_or_what_it_calls_is_edited(tmp_path):
    def run(script=SCRIPT, helper="2 * x", *arguments):
        (tmp_path / "script.py").write_text(script)
        (tmp_path / "helpers.py").write_text(f"def double(x):\n    return {helper}\n")
        result = run_python("-B", tmp_path / "script.py", *arguments)
        assert result.stderr == ""
        return result.stdout.split()

    assert run(SCRIPT, "2 * x", "tune")[:3] == ["exact", "2", "3.0"]
    measured = trial_count()
    assert run() == ["exact", "2", "3.0", "False"]
    assert run(SCRIPT.replace("a comment", "another").replace("[1, 2]", "[1, 2, 3]"))[0] == "exact"
    assert run(SCRIPT.replace("0.002", "0.003"))[:2] == ["transferred", "2"]
    assert run(SCRIPT.replace("OFFSET = 1", "OFFSET = 2"))[0] == "transferred"
    assert run(SCRIPT, "x + x")[0] == "transferred"
    assert trial_count() == measured


@pytest.mark.slow("starts many processes")
def test_a_plugins_kernel_is_tuned_from_the_command_line_and_then_called(tmp_path):
    words = ["square_product", "n=20", "--plugin", PLUGIN]
    tuned = json.loads(run_tuner("tune", *words, "--trials", 4, "--json").stdout)
    assert (tuned["trials"], tuned["failures"]) == (4, {})
    best = json.loads(run_tuner("best", *words, "--header", tmp_path / "a.h", "--json").stdout)
    assert (best["source"], best["config"]) == ("exact", tuned["config"])
    assert f"#define ROWS {tuned['config']['ROWS']}\n" in (tmp_path / "a.h").read_text()
    assert "floats in a vector" in run_tuner("show", *words).stdout

    script = """from plugin import *
c, a, b, n = samples(20)
square_product(c, a, b, n)
print(square_product.best(c, a, b, n).source, np.allclose(c, a @ b, atol=1e-4))"""
    assert run_python("-B", "-c", script, cwd=PLUGIN.parent).stdout.split() == ["exact", "True"]


@pytest.mark.slow("starts many processes")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tune", "square_product"], "n: is required by square_product"),
        (["tune", "square_product", "n=x"], "n: should be a valid integer"),
        (["tune", "square_product", "n=4", "m=1"], "m: square_product has no such field"),
        (["build", "square_product", "n=4"], "only a call runs it"),
        (["bench", "square_product", "n=4"], "only a call runs it"),
        (["show", "square_product", "n=4", "--code", "asm"], "only a call runs it"),
        (["tune", "tuner.kernel.other", "source=abc"], "load the plug-in that declares it"),
    ],
)
def test_a_command_that_cannot_work_says_why(words, message):
    result = run_tuner(*words, "--plugin", PLUGIN)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert message in result.stderr


@pytest.mark.parametrize("name", ["log.jsonl", "log.csv"])
def test_an_export_carries_the_results_to_another_log(tmp_path, name):
    kernel, x = sleeper(), np.ones(8)
    kernel.tune(x, step=0.1)
    tuner.export_log(tmp_path / name)
    tuner.import_log(tmp_path / name, db=tmp_path / "other.db")
    assert kernel.best(x, step=0.1, db=tmp_path / "other.db", strict=True).config == {"tile": 8}


def test_its_own_module_may_declare_a_plugins_kernel_again():
    script = """import importlib, tuner, plugin
importlib.reload(plugin)
print(tuner.best({"op": "square_product", "n": 8}).source)
tuner.autotune({}, name="square_product", samples=lambda: ())(print)"""
    result = run_python("-B", "-c", script, cwd=PLUGIN.parent)
    assert result.stdout == "default\n"
    assert "already registered; give the kernel a name=" in result.stderr
