"""C and C++ functions: their knobs, their arguments, and what is refused."""

import subprocess
import tempfile
from contextlib import nullcontext

import numpy as np
import pytest

import tuner
from tests.support import require
from tests.user_code.kernels import DELAYS, SCALE, logged, trial_count, vectors


def test_tune_then_best_then_a_call(source, tmp_path):
    scale, (y, x, n) = tuner.from_source(source(SCALE), "scale", DELAYS, outputs=[0]), vectors()
    result = scale.tune(y, x, np.int32(n), db=tmp_path / "own.db")
    assert (result.config, result.trials) == ({"DELAY": 0}, 3)
    assert not y.any()
    schedule = scale.best(y, x, n, db=tmp_path / "own.db")
    assert (schedule.source, schedule.config) == ("exact", {"DELAY": 0})
    assert scale(y, x, n) is None
    assert (y == 2 * x).all()
    trial = tuner.Log(tmp_path / "own.db").latest_trials(1)[0]
    version = subprocess.check_output(["cc", "--version"], text=True).splitlines()[0]
    assert trial.compiler_version == version


def test_knobs_are_macros_or_flags_and_a_header_holds_them(source, tmp_path):
    path = source("double f(void) { return (TYPE)RATE * ON + FLAGGED + FIXED; }")
    knobs = {"TYPE": ["float", "int"], "RATE": [2.5], "ON": [True], "MORE": ["-DFLAGGED=10 -O1"]}
    f = tuner.from_source(path, "f", knobs, flags="-DFIXED=100 -Wall -Wextra -Werror")
    assert (f(), f(TYPE="int")) == (112.5, 112)

    f.best(header=tmp_path / "tuned.h")
    header = (tmp_path / "tuned.h").read_text()
    assert "-DFIXED=100 -Wall -Wextra -Werror -DFLAGGED=10 -O1" in header
    main = source("double f(void); int main(void) { return 2 * f(); }", "main.c")
    flags = ["-DFIXED=100", "-DFLAGGED=10", "-include", tmp_path / "tuned.h"]
    subprocess.run(["cc", *flags, path, main, "-o", tmp_path / "main"], check=True)
    assert subprocess.run([tmp_path / "main"]).returncode == 225


def test_a_header_never_replaces_the_kernels_own_source(source):
    own = source("#define OWN 1", "own.h")
    f = tuner.from_source(source('#include "own.h"\nint f(void) { return A; }'), "f", {"A": [1]})
    with pytest.raises(tuner.InputError, match="part of the kernel's own source"):
        f.best(header=own)
    assert own.read_text() == "#define OWN 1"


@pytest.mark.parametrize("name", ["kernel.c", "kernel.cpp"])
@pytest.mark.parametrize(
    ("definition", "arguments", "expected"),
    [
        ("static long f(size_t n, short m) { return n - m; }", (2**40, np.int8(-1)), 2**40 + 1),
        ("unsigned long f(void) { return -1; }", (), 2**64 - 1),
        ("float f(float a, double b) { return a * b; }", (0.5, np.float32(3)), np.float32(1.5)),
        ("int f(const int *p, int on) { return !p + on; }", (None, True), 2),
        ("double f(double a[][2]) { return a[1][0]; }", (np.arange(4.0).reshape(2, 2),), 2.0),
        (
            "int f(const long long *p, char *b) { return p[1] + *b; }",
            (np.arange(2), np.ones(1, bool)),
            2,
        ),
        (
            "typedef struct { int a; } R; int f(R *r) { return r->a; }",
            (np.array([(7,)], "i4,"),),
            7,
        ),
        ("float *f(float *p) { return p; }", (np.ones(1, np.float32),), None),
    ],
)
def test_arguments_and_results_take_the_functions_own_types(
    source, name, definition, arguments, expected
):
    require("c++")
    result = tuner.from_source(source(f"#include <stddef.h>\n{definition}", name), "f")(*arguments)
    assert (result, type(result)) == (expected, type(expected))


def test_a_cpp_template_in_a_namespace_is_tuned(source):
    require("c++")
    text = """
    #include <vector>
    namespace image { template <class T, int step> T total(const T *x, int n) {
      std::vector<T> sums(step);
      for (int i = 0; i < n; i++) sums[i % step] += x[i];
      return step == 4 ? sums[0] : sums[0] + (step > 1 ? sums[1] : 0);
    } }
    """
    total = tuner.from_source(
        source(text, "a.cc"), "image::total<double, STEP>", {"STEP": [1, 2, 4]}
    )
    _, x, n = vectors(dtype=np.float64)
    assert total.tune(x, n).failures == {"wrong_result": 1}
    assert total(x, n) == pytest.approx(x.sum())


def test_openmp_gets_the_targets_threads(source):
    text = "#include <omp.h>\nint threads(void) { return omp_get_max_threads(); }"
    kernel = tuner.from_source(source(text), "threads", flags="-fopenmp", reference=lambda: 1)
    assert not kernel.tune(target=tuner.Target("cpu", 1)).failures


def test_a_function_named_as_one_of_the_c_librarys_is_the_users(source):
    text = "__attribute__((noinline)) int getpid(void) { return -7; }"
    assert tuner.from_source(source(text), "getpid", flags="-O0")() == -7


def test_fast_math_leaves_the_callers_subnormals_alone(source):
    tuner.from_source(source("int f(void) { return 1; }"), "f", flags="-ffast-math")()
    assert (np.array([1], np.uint32).view(np.float32) * 2).view(np.uint32) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y, x, n: (y, x[::2], n), "cannot take x: it is not contiguous"),
        (lambda y, x, n: (y, list(x), n), "cannot take x: .* it is a list"),
        (lambda y, x, n: (y, x, "3"), "cannot take n: .* it is a str"),
        (lambda y, x, n: (y, x, 2**70), "cannot take n: .* 64 bits"),
        (lambda y, x, n: (y, x.astype(">f4"), n), "cannot take x: C has no type"),
        (lambda y, x, n: (y, x.astype(float), n), r"argument 2 of 'scale'.*kernel.c, line 3"),
        (lambda y, x, n: (y, n, n), "argument 2 of 'scale' makes pointer from integer"),
        (lambda y, x, n: (y, x), "too few arguments"),
    ],
)
def test_an_argument_that_c_cannot_take_is_named_before_any_trial(source, change, message):
    scale = tuner.from_source(source(SCALE), "scale", DELAYS)
    for method in (scale.tune, scale):
        with pytest.raises(tuner.ArrayError, match=message):
            method(*change(*vectors()))
    assert trial_count() == 0


def test_a_missing_compiler_or_function_is_named_before_any_trial(source, monkeypatch):
    with pytest.raises(tuner.InputError, match="no function 'scael'; did you mean 'scale'"):
        tuner.from_source(source(SCALE), "scael", DELAYS).tune(*vectors())
    with pytest.raises(tuner.InputError, match="declares 'f', and does not define it"):
        tuner.from_source(source("int f(void);", "declared.c"), "f").tune()
    monkeypatch.setenv("CC", "no-such-cc -O2")
    scale = tuner.from_source(source(SCALE), "scale", DELAYS)
    with pytest.raises(tuner.TargetError, match="the compiler no-such-cc was not found"):
        scale.tune(*vectors())
    assert (scale.best(*vectors()).source, trial_count()) == ("default", 0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"path": "missing.c"}, "cannot read .*missing.c"),
        ({"path": "kernel.f90"}, "must end in .c"),
        ({"function": "f(); int g"}, "not the name of a function"),
        ({"knobs": {"A B": [1]}}, "a knob cannot be named 'A B'"),
        ({"knobs": {"A": []}}, "has no values"),
        ({"knobs": {"A": ["1\n#include <x>"]}}, "knob 'A' has the value"),
        ({"knobs": {"A": ["1 /* open"]}}, "becomes a macro"),
        ({"knobs": {"A": [(1, 2)]}}, "knob 'A' has the value"),
        ({"grid": 1}, "for a .cu file"),
        ({"output": [0]}, "did you mean 'outputs'"),
        ({"rtol": -1}, "rtol must be a number"),
        ({"valid": True}, "valid must be a function"),
        ({"flags": [3]}, "flags must be text"),
        ({"flags": "-D'"}, "cannot read the flags"),
    ],
)
def test_a_bad_declaration_is_refused(source, given, message):
    with pytest.raises(tuner.InputError, match=message):
        tuner.from_source(**{"path": source(SCALE), "function": "scale"} | given)


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": [3]}, "outputs lists argument 3, and the call has only 3"),
        ({"outputs": ["n"]}, "n, which is not an array"),
        ({"key": ["m"]}, "key names no argument: 'm'"),
        ({"valid": lambda c: c["TILE"]}, r"valid raised KeyError: 'TILE' \(.*test_c.py, line"),
        ({"valid": lambda c, m: True}, "valid takes 'm', which is no argument"),
        ({"valid": lambda c, limit=8: limit != 8}, "no config of scale is valid"),
        ({"reference": lambda y, x, n: 1 / 0}, r"ZeroDivisionError.*test_c.py, line"),
        ({"reference": lambda y, x, n: x[1:], "outputs": [0]}, r"gives y shape \(99,\)"),
        ({"reference": lambda y, x, n: None}, "nothing to check"),
    ],
)
def test_a_bad_option_stops_tuning_before_any_trial(source, options, message):
    with pytest.raises(tuner.TunerError, match=message):
        tuner.from_source(source(SCALE), "scale", DELAYS, **options).tune(*vectors())
    assert trial_count() == 0


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize("reference", [None, lambda y, x, n: 2 * x])
def test_a_compile_error_is_logged_in_the_compilers_words(source, reference):
    path = source(f'_Static_assert(DELAY != 4000, "too patient");{SCALE}')
    scale = tuner.from_source(path, "scale", DELAYS, outputs=[0], reference=reference)
    assert scale.tune(*vectors()).config == {"DELAY": 0}
    failed = logged("DELAY")[4000]
    assert failed.status == "compile_error"
    assert f'{path}:1:1: error: static assertion failed: "too patient"' in failed.message


def test_a_run_stops_if_its_first_configs_all_fail_to_compile(source):
    f = tuner.from_source(source("int f(void) { return A + oops; }"), "f", {"A": range(100)})
    with pytest.raises(tuner.TuningError, match=r"the first 8 trials .* 'oops' undeclared"):
        f.tune()
    assert trial_count() == 8


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: b"/* caf\xe9 */" + text.encode(),
    ],
    ids=["CRLF", "BOM", "Windows-1252"],
)
def test_source_compiles_however_it_was_saved_and_wherever_it_is(source, saved):
    path = source("", "it's a földer $x/a b.c")
    path.write_bytes(saved(SCALE))
    y, x, n = vectors()
    tuner.from_source(path, "scale", DELAYS, outputs=["y"])(y, x, n)
    assert (y == 2 * x).all()
    path.write_text(SCALE, "utf-16")
    with pytest.raises(tuner.InputError, match="save it as UTF-8"):
        tuner.from_source(path, "scale")


@pytest.mark.slow("tunes for seconds")
def test_a_run_leaves_no_compiler_and_no_file_behind(source, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)
    scale = tuner.from_source(source(SCALE), "scale", {"DELAY": range(1000)}, outputs=[0])
    assert scale.tune(*vectors(), time_limit=3, target=tuner.Target("cpu", 1)).trials > 1
    assert list(scratch.iterdir()) == []


def test_knobs_reach_further_source_files(source):
    inner = source("#ifndef TILE\n#define TILE 8\n#endif\nint g(void) { return TILE; }", "inner.c")
    outer = source("int g(void); int f(void) { return g(); }")
    assert tuner.from_source(outer, "f", {"TILE": [16]}, flags=[inner])() == 16


@pytest.mark.parametrize("suffix", [".a", ".so"])
def test_a_library_is_linked_and_is_part_of_the_source(source, tmp_path, suffix):
    def make(value):
        path = source(f"int g(void) {{ return {value}; }}", "g.c")
        link = "ar rcs libg.a g.o" if suffix == ".a" else "cc -shared g.o -o libg.so"
        subprocess.run(f"cc -c -fPIC {path.name} && {link}", shell=True, cwd=tmp_path, check=True)

    make(1)
    path, flags = source("int g(void); int f(void) { return g(); }"), ["-L", tmp_path, "-lg"]
    before = (f := tuner.from_source(path, "f", flags=flags)).best().workload
    assert f() == 1
    make(2)
    assert f.best().workload != before
    assert suffix == ".so" or f() == 2  # a process keeps the shared library that it has loaded


def test_a_knob_that_would_change_nothing_is_named(source):
    path = source("#define TILE 4\nint f(int n) { return TILE; }")
    with pytest.raises(tuner.InputError, match="its own #define of the knob TILE"):
        tuner.from_source(path, "f", {"TILE": [8]})
    with pytest.raises(tuner.InputError, match="no parameter can have its name"):
        tuner.from_source(path, "f", {"n": [8]})
    with pytest.warns(tuner.TunerWarning, match="never use the knob TILES"):
        tuner.from_source(path, "f", {"TILES": [8]})


@pytest.mark.parametrize(
    ("declaration", "dtype", "is_taken"),
    [
        ("const float *p", "float16", False),
        ("const float *p", "bool", False),
        ("long long *p", "float64", False),
        ("real *p", "float64", False),
        ("real *p", "float32", True),
        ("v4 *p", "float32", True),
        ("row *p", "float32", True),
        ("pair *p", "float32", True),
        ("unsigned short *p", "float16", True),
    ],
)
def test_an_arrays_type_must_fit_its_pointer(source, declaration, dtype, is_taken):
    types = """typedef float real; typedef float row[8]; typedef struct { float a, b; } pair;
    typedef float v4 __attribute__((vector_size(16)));"""
    f = tuner.from_source(source(f"{types}\nint f({declaration}) {{ return 1; }}"), "f")
    with nullcontext() if is_taken else pytest.raises(tuner.ArrayError, match="argument 1 of"):
        assert f(np.zeros(8, dtype)) == 1


def test_an_overload_is_known_by_its_number_of_arguments(source):
    require("c++")
    text = "void f(int n) {}\nvoid f(float *y, int n) { *y = n; }"
    f = tuner.from_source(source(text, "a.cpp"), "f", outputs=["y"])
    assert not f.tune(np.zeros(1, np.float32), 3).failures
