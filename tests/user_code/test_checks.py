"""Only a config that gives the right answer, and does nothing else, can win."""

import dataclasses
import os
import time

import numpy as np
import pytest

import tuner
from tests.user_code.kernels import logged, vectors

FAULTY = """
#include <unistd.h>
enum { fine, wrong, half_written, crashing, hanging, overrun, underrun, overread, vandal };
void scale(float *y, float *x, int n) {
  if (MODE == fine) usleep(2000);  /* so that any other would win */
  if (MODE == crashing) *(volatile int *)0 = 1;
  while (MODE == hanging) pause();
  for (int i = 0; i < (MODE == half_written ? n / 2 : n); i++) y[i] = 2 * x[i];
  if (MODE == wrong) y[7] *= 1.01f;
  if (MODE == overrun) y[n] = 0;
  if (MODE == underrun) y[-1] = 0;
  if (MODE == overread) (void)((volatile float *)x)[n + 16];
  if (MODE == vandal) x[3] = 0;
}
"""
CAUSES = {
    "wrong": ("wrong_result", "1 of 100 elements are wrong; y[7] is"),
    "half_written": ("wrong_result", "y[50] was left or made from poison"),
    "crashing": ("crash", "Segmentation fault"),
    "hanging": ("timeout", "no result within"),
    "overrun": ("wrong_result", "the kernel wrote outside y"),
    "underrun": ("wrong_result", "the kernel wrote outside y"),
    "overread": ("crash", "Segmentation fault"),
    "vandal": ("wrong_result", "the kernel changed x"),
}


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize("reference", [None, lambda y, x, n: 2 * x], ids=["first", "reference"])
def test_no_faulty_c_config_wins_and_each_is_logged_with_its_cause(source, reference):
    modes = [*CAUSES, "fine"] if reference else ["fine", *CAUSES]
    path, (y, x, n) = source(FAULTY), vectors()
    timeout = 3 if reference else None  # until a config has passed, the default is 30 s
    scale = tuner.from_source(
        path, "scale", {"MODE": modes}, outputs=[0], reference=reference, timeout=timeout
    )
    y[:] = 2 * x  # the right answer is there already, and must not excuse a config
    assert scale.tune(y, x, n).config == scale.best(y, x, n).config == {"MODE": "fine"}
    for mode, (status, message) in CAUSES.items():
        trial = logged("MODE")[mode]
        assert (mode, trial.status) == (mode, status)
        assert message in trial.message
        assert trial.message.endswith(f"({path}, line 4)")


@pytest.mark.slow("tunes for seconds")
def test_without_a_reference_a_first_config_that_is_unsound_gives_way_to_the_next(source):
    modes = ["half_written", "crashing", "overrun", "fine", "wrong"]
    scale = tuner.from_source(source(FAULTY), "scale", {"MODE": modes}, outputs=[0])
    assert scale.tune(*vectors(), strategy="grid").config == {"MODE": "fine"}
    statuses = [logged("MODE")[mode].status for mode in modes]
    assert statuses == ["wrong_result", "crash", "wrong_result", "ok", "wrong_result"]
    assert "50 of 100 elements are not written" in logged("MODE")["half_written"].message


@pytest.mark.slow("tunes for seconds")
def test_no_faulty_python_config_wins_and_each_is_logged_with_its_cause():
    causes = {
        "wrong": ("wrong_result", "the result[0] is"),
        "short": ("wrong_result", "has shape (50,), not (100,)"),
        "narrow": ("wrong_result", "is float16, not float32"),
        "nothing": ("wrong_result", "it gave 0 results, not 1"),
        "raising": ("crash", "KeyError: 'planted'"),
        "exiting": ("crash", "exited with status 3"),
        "hanging": ("timeout", "no result within 2 s"),
        "overrun": ("wrong_result", "wrote outside x"),
        "vandal": ("wrong_result", "the kernel changed x"),
    }

    @tuner.autotune(knobs={"mode": ["fine", *causes]}, timeout=2)
    def double(x, *, mode):
        y = 2 * x
        time.sleep({"fine": 0.002, "hanging": 1000}.get(mode, 0))
        if mode == "raising":
            raise KeyError("planted")
        if mode == "exiting":
            os._exit(3)
        if mode == "overrun":
            np.lib.stride_tricks.as_strided(x, (2,), (-4,))[1] = 0
        if mode == "vandal":
            x[0] = 0
        others = {"wrong": y + 0.1, "short": y[:50], "narrow": y.astype("f2"), "nothing": None}
        return others.get(mode, y)

    _, x, _ = vectors()
    assert double.tune(x).config == {"mode": "fine"}
    for mode, (status, message) in causes.items():
        trial = logged("mode")[mode]
        assert (mode, trial.status) == (mode, status)
        assert message in trial.message
        assert __file__ in trial.message
    assert (x == vectors()[1]).all()


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"outputs": ["y"]},
        {"outputs": ["y"], "reference": lambda y, x: y + x},
        {"reference": lambda y, x: y + x},
        {"reference": lambda y, x: y.__setitem__(..., y + x)},
    ],
)
def test_an_array_that_is_updated_in_place_is_restored_before_every_call(options):
    @tuner.autotune(knobs={"times": [1, 2]}, **options)
    def add(y, x, *, times):
        if y.max() > 1:
            raise ValueError("it has been updated before")
        y += times * x

    y, x = np.ones(100, np.float32), vectors()[1]
    assert add.tune(y, x).failures == {"wrong_result": 1}
    assert (logged("times")[1].status, y.max()) == ("ok", 1)


@pytest.mark.slow("tunes for seconds")
def test_what_the_reference_leaves_of_an_output_must_be_left():
    def reference(y, x):
        y[1:-1] = x[2:] - x[:-2]

    @tuner.autotune({"edges": ["kept", "zeroed", "short"]}, outputs=[0], reference=reference)
    def differences(y, x, *, edges):
        stop = -2 if edges == "short" else -1
        y[1:stop] = (x[2:] - x[:-2])[: len(y) + stop - 1]
        if edges == "zeroed":
            y[0] = 0

    differences.tune(np.full(100, 5, np.float32), vectors()[1])
    assert logged("edges")["kept"].status == "ok"
    assert "y[0] is 0.0, and should be 5.0" in logged("edges")["zeroed"].message
    assert "y[98] was left or made from poison" in logged("edges")["short"].message


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize("dtype", ["uint8", "bool", "int64", "float16", "float64", "complex64"])
def test_an_unwritten_element_is_found_whatever_the_right_value(dtype):
    @tuner.autotune(knobs={"start": [0, 1]}, outputs=[0])
    def copy(y, x, *, start):
        y[start:] = x[start:]

    x = np.full(10, np.nan if dtype[0] in "fc" else 0xA5, dtype)  # as much like poison as may be
    assert copy.tune(x.copy(), x).failures == {"wrong_result": 1}
    assert logged("start")[0].status == "ok"


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize(
    ("dtype", "options", "passing"),
    [
        ("float32", {}, [0, 1e-5]),
        ("float64", {}, [0]),
        ("float32", {"rtol": 1e-2}, [0, 1e-5, 1e-3]),
        ("float32", {"rtol": 0, "atol": 1e-7}, [0]),
        ("int64", {"rtol": 1}, [0]),
    ],
)
def test_tolerances_follow_the_dtype_unless_they_are_set(dtype, options, passing):
    @tuner.autotune(knobs={"error": [0, 1e-5, 1e-3, 0.1]}, **options)
    def scale(x, *, error):
        return (x * (1 + error)).astype(x.dtype)

    scale.tune((vectors()[1] * 1e6).astype(dtype))
    assert sorted(e for e, trial in logged("error").items() if trial.latency) == passing


@pytest.mark.slow("tunes for seconds")
def test_looser_tolerances_give_a_refused_config_another_trial():
    def scale(x, *, error):
        time.sleep(0 if error else 0.002)
        return x * (1 + error)

    x, knobs = vectors()[1], {"error": [0, 1e-3]}
    assert tuner.autotune(knobs)(scale).tune(x).config == {"error": 0}
    assert tuner.autotune(knobs, rtol=1e-2)(scale).tune(x).config == {"error": 1e-3}
    assert tuner.autotune(knobs)(scale).tune(x).config == {"error": 0}


def test_scratch_may_hold_anything():
    @tuner.autotune(knobs={"fill": [1, 2]}, scratch=["work"])
    def double(x, work, *, fill):
        work[:] = fill
        return 2 * x

    assert not double.tune(vectors()[1], np.zeros(4)).failures


def test_samples_keep_their_strides_alignment_and_shared_memory():
    whole = np.arange(200.0).reshape(10, 20)
    columns, turned, pair = whole[:, 1:9:2], whole.T[::-1], {"both": [np.ones(3), np.ones(0)]}
    layout = columns.strides, turned.strides, columns.ctypes.data % 64

    @tuner.autotune(knobs={"strays": [False, True]})
    def negate(columns, turned, pair, *, strays):
        assert (columns.strides, turned.strides, columns.ctypes.data % 64) == layout
        columns *= -1
        assert turned[-2, 0] == -1
        pair["both"][0][0] += 1 + strays

    assert negate.tune(columns, turned, pair).failures == {"wrong_result": 1}
    assert "pair['both'][0][0] is 3.0, and should be 2.0" in logged("strays")[True].message


def test_a_write_between_the_elements_of_a_strided_output_is_found():
    @tuner.autotune(knobs={"strays": [False, True]}, outputs=[0])
    def fill(y, *, strays):
        np.lib.stride_tricks.as_strided(y, (2 * len(y) - 1,), (8,))[:: 2 - strays] = 1

    assert fill.tune(np.zeros(20)[::2]).failures == {"wrong_result": 1}
    assert "wrote outside y" in logged("strays")[True].message


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize(
    ("result", "reference"),
    [
        (lambda x: 2 * x, lambda x: 2 * x.astype(float)),
        (lambda x: float(x.sum()), lambda x: x.sum()),
        (lambda x: x.sum(), lambda x: sum(x.tolist())),
        (lambda x: (2 * x).astype(int), lambda x: np.floor(2 * x)),
    ],
)
def test_the_reference_may_have_another_dtype(result, reference):
    @tuner.autotune(knobs={"error": [0, 1]}, reference=reference)
    def kernel(x, *, error):
        return result(x) + error

    kernel.tune(vectors()[1])
    assert [logged("error")[error].status for error in (0, 1)] == ["ok", "wrong_result"]


def test_an_output_of_zeros_does_not_hide_a_config_that_forgets_to_add():
    @tuner.autotune(knobs={"adds": [True, False]}, outputs=[0], reference=lambda y, x: y + x)
    def add(y, x, *, adds):
        y[:] = y + x if adds else x

    add.tune(*vectors()[:2])
    assert [logged("adds")[adds].status for adds in (True, False)] == ["ok", "wrong_result"]


@dataclasses.dataclass
class Holder:
    array: np.ndarray


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize("fault", ["result", "argument"])
def test_arrays_inside_objects_are_checked(fault):
    @tuner.autotune(knobs={"skip": ["", fault]})
    def step(state, *, skip):
        state.array += skip != "argument"
        return Holder(state.array * (skip != "result")), "done"

    state = Holder(np.zeros(3))
    assert step.tune(state).failures == {"wrong_result": 1}
    assert not state.array.any()


def test_a_list_that_is_changed_is_refused():
    @tuner.autotune(knobs={"backwards": [False, True]})
    def sort(items, *, backwards):
        return items.sort(reverse=backwards) or "done"

    with pytest.raises(tuner.TuningError, match="a list among the arguments is changed"):
        sort.tune([2, 1, 3])
