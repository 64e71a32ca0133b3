import os
import random
import resource
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import tuner
from tests.cuda.gpus import GPUS
from tests.support import ROOT, assert_right, cpu_with, python, random_inputs, run_python
from tuner.codegen.artifact import Artifact
from tuner.runtime.backends import backend_of
from tuner.runtime.code_cache import cache_folder, cached, describe_cache
from tuner.runtime.compilation import compile
from tuner.runtime.cpu.compiler import LlvmCompiler
from tuner.runtime.loading import load_kernel
from tuner.templates.catalog import Catalog

DENSE = tuner.Workload("dense", m=5, n=24, k=7)
BUILD = """
import tuner
from tests.support import assert_right, random_inputs
workload = tuner.Workload("dense", m="?", n=24, k=7)
x, weight = (inputs := random_inputs(workload.with_size(5))).values()
assert_right(workload.with_size(5), inputs, tuner.build(workload).bind(weight=weight)(x))
"""
NO_WORK = """
import tuner.runtime.cpu.compiler, tuner.templates.catalog
del tuner.runtime.cpu.compiler.object_code, tuner.templates.catalog.Catalog.write
"""


def entries():
    return sorted(cache_folder().glob("*"))


def is_stored(key):
    return cached([key], lambda: None) is not None


def store(key, size=3000):
    return cached([key], lambda: random.Random(key).randbytes(size))


def assert_dense_builds():
    inputs = random_inputs(DENSE)
    assert_right(DENSE, inputs, tuner.build(DENSE)(**inputs))


def assert_runs(*arguments, **options):
    result = run_python(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.slow("starts many processes")
def test_processes_share_the_cache_and_a_later_one_neither_generates_nor_compiles():
    for process in [python("-c", BUILD) for _ in range(2)]:
        with process:
            assert process.communicate() == ("", "")
    assert_runs("-c", NO_WORK + BUILD)
    assert stat.S_IMODE(cache_folder().stat().st_mode) == 0o700
    assert {stat.S_IMODE(entry.stat().st_mode) for entry in entries()} == {0o600}


def test_instruction_set_and_flags_are_part_of_the_key():
    source = "define float @f(float %x) {\n %y = fadd float %x, %x\n ret float %y\n}"
    sse2, neon = (LlvmCompiler(cpu_with(isa).device.instruction_set) for isa in ("sse2", "neon"))
    artifacts = Artifact(source, sse2), Artifact(source, neon), Artifact(source, sse2, ("avx",))
    assert len({compile(artifact).image for artifact in artifacts}) == 3


def test_kernels_for_other_types_threads_or_configs_are_kept_apart():
    def signature(batch, threads=1, **knobs):
        catalog = Catalog(DENSE, cpu_with(tuner.devices()[0].isa, threads))
        inputs = {"x": tuner.TensorType((batch, 7)), "weight": tuner.TensorType((24, 7))}
        outputs = {"y": tuner.TensorType((batch, 24))}
        config = catalog.default_of("cpu_dense") | knobs
        return load_kernel(catalog, config, inputs, outputs).signature

    def count():
        signatures = [signature(5), signature("5"), signature(5, 2), signature(5, rows=2)]
        assert [each.sizes for each in signatures] == [(), ("5",), (), ()]
        assert len({each.packers[0].digest for each in signatures}) == 1
        return len(entries())

    assert count() == count() == 8  # an artifact and a binary for each


def test_packers_that_give_other_bytes_have_other_digests(target):
    def digest(vectors=1, **fields):
        workload = tuner.Workload("dense", **{"m": 5, "n": 24, "k": 7} | fields)
        catalog, op = Catalog(workload, target), workload.fields
        config = catalog.default_of("cpu_dense") | {"vectors": vectors}
        module = load_kernel(catalog, config, op.input_types(), op.output_types())
        return module.signature.packers[0].digest

    assert digest() == digest(bias=True, activation="relu")
    assert len({digest(), digest(k=8), digest(vectors=2)}) == 3


def flip_a_byte(paths):
    for path in paths:
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


def swap(paths):
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, contents[1:] + contents[:1], strict=True):
        path.write_bytes(content)


def replace_with_pipes(paths):
    for path in paths:
        path.unlink()
        os.mkfifo(path, 0o600)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte,
        swap,
        replace_with_pipes,
        lambda paths: [os.truncate(path, path.stat().st_size // 2) for path in paths],
        lambda paths: [os.truncate(path, 0) for path in paths],
        lambda paths: shutil.rmtree(cache_folder()),
    ],
)
def test_damaged_entries_are_made_again(damage):
    assert_dense_builds()
    value = store("key")
    damage(entries())
    assert_dense_builds()
    assert cached(["key"], lambda: "new") == "new" != value
    assert cached(["key"], lambda: "newer") == "new"


@pytest.mark.parametrize("part", ["folder", "entry"])
@pytest.mark.parametrize("exposure", ["writable", "owned"])
def test_what_another_user_could_have_written_is_not_read(part, exposure):
    store("key")
    assert is_stored("key")
    path = cache_folder() if part == "folder" else entries()[0]
    if exposure == "writable":
        path.chmod(path.stat().st_mode | stat.S_IWGRP)
    elif os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        pytest.skip("only root can give a file away")
    assert not is_stored("key")
    if part == "folder":
        with pytest.raises(tuner.TunerError, match="another user owns"):
            describe_cache()


def test_cache_that_cannot_be_made_is_passed_over(monkeypatch):
    monkeypatch.setenv("TUNER_CACHE_DIR", f"{__file__}/cache")
    assert_dense_builds()


def test_cache_that_takes_no_writes_still_serves_and_keeps_no_draft():
    value, limits = store("old"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        new, old = store("new"), cached(["old"], bytes)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (len(new), old, len(entries())) == (3000, value, 1)


def test_least_recently_used_entries_go_at_the_limit(monkeypatch):
    monkeypatch.setenv("TUNER_CACHE_SIZE", "40KiB")
    store("used")
    for number in range(30):
        store(str(number))
        assert is_stored("used")
        assert len(entries()) <= 10
    store("too large", 50_000)
    assert [*map(is_stored, ("29", "0", "too large"))] == [True, False, False]


def test_threads_may_read_write_and_trim_at_once(monkeypatch):
    monkeypatch.setenv("TUNER_CACHE_SIZE", "40KiB")
    keys = [str(number % 23) for number in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(store, keys)] == [random.Random(key).randbytes(3000) for key in keys]


def test_size_of_zero_turns_it_off_and_nonsense_is_refused(monkeypatch):
    monkeypatch.setenv("TUNER_CACHE_SIZE", "0")
    assert_dense_builds()
    assert not cache_folder().exists()
    monkeypatch.setenv("TUNER_CACHE_SIZE", "plenty")
    with pytest.raises(tuner.InputError, match="TUNER_CACHE_SIZE must be a size such as"):
        tuner.build(DENSE)


def test_search_stores_no_candidates(target):
    tuner.tune(DENSE, target, trials=4, strategy="random")
    assert entries() == []


def test_plugins_template_is_generated_every_time(target, monkeypatch):
    from tests.plugins.faulty import Faulty

    workload = tuner.Workload("double")
    x, original = random_inputs(workload)["x"], Faulty.kernel
    assert (tuner.build(workload, target)(x) == 2 * x).all()
    edited = tuner.Config(behaviour="wrong")
    monkeypatch.setattr(Faulty, "kernel", lambda self, k, config: original(self, k, edited))
    assert (tuner.build(workload, target)(x) == 3 * x).all()


def test_edit_to_tuners_own_source_is_never_served_stale(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "tuner", tmp_path / "copy" / "tuner", ignore=ignored)
    template = tmp_path / "copy/tuner/templates/cpu/dense.py"

    def use(value, before=""):
        script = f"import tuner.runtime.code_cache as c; {before}\n"
        script += f"print(c.cached(['key'], lambda: {value}), end='')"
        return assert_runs("-c", script, cwd=tmp_path / "copy")

    assert (use(1), use(2)) == ("1", "1")
    # This process has imported the old source, so what it makes must not pass for the new one's.
    edit = f"import time; time.sleep(0.05); open({str(template)!r}, 'a').write('# edited')"
    assert (use(3, edit), use(4), use(5)) == ("3", "4", "4")


def test_gpu_artifact_reads_back_with_its_launches():
    target = GPUS[0]
    catalog = Catalog(tuner.Workload("dense", m=4, n=16, k=32), target)
    made = backend_of(target.device).artifact(catalog.program(catalog.default), target)
    cached(["a GPU's artifact"], lambda: made)
    read = cached(["a GPU's artifact"], lambda: pytest.fail("it was not stored"))
    assert read.launches[None][0].blocks() == made.launches[None][0].blocks()
