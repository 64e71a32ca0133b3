"""Halves, TF32 and tensor cores: their results, their machine code, and when they are served."""

import importlib.metadata
import random
import re
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tuner
from tests import strategies
from tests.cuda.gpus import GPUS
from tests.support import make_trial
from tuner.codegen.cuda_c import launches, print_cuda
from tuner.codegen.expressions import bitcast, constant
from tuner.codegen.gpu_operations import load_matrices, multiply_matrices
from tuner.codegen.nvrtc import find_nvrtc
from tuner.compiler.lock import Lock, write_lock
from tuner.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tuner.core.tensor_type import TensorType
from tuner.core.trial import Phase
from tuner.measure.oracle import Oracle
from tuner.templates.catalog import Catalog
from tuner.templates.cuda.gemm.tensor_cores import CudaTensorCores
from tuner.templates.cuda.resources import most_shared

TENSOR_CORES = CudaTensorCores.name
FORMATS = {
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "tf32": {"tf32": True},
    "wide-sums": {"dtype": "float16", "output_dtype": "float32"},
}
LARGE = {"op": "dense", "m": 4096, "n": 3072, "k": 768, "bias": True}
LARGE_CONV = {"op": "group_conv2d", "input": [32, 14, 14, 256], "layout": "NHWC", "padding": 1}
LARGE_CONV |= {"out_channels": 256, "kernel": 3, "groups": 2}


@pytest.mark.slow("compiles many kernels with g++")
@pytest.mark.parametrize("family", ["dense", "conv"])
@pytest.mark.parametrize("formats", FORMATS)
@settings(max_examples=5)
@given(data=st.data(), seed=st.integers(0, 1000))
def test_any_shape_agrees_with_the_reference(family, formats, data, seed, verify, gpu_target):
    plain = data.draw(strategies.FAMILIES[family].filter(lambda w: w.fields.flops() < 1e6))
    catalog = Catalog(tuner.Workload.from_dict(plain.to_dict() | FORMATS[formats]), gpu_target)
    for template, space in catalog.space.parts.items():
        if formats != "tf32" or template == TENSOR_CORES:
            config = catalog.check({"template": template, **space.sample(random.Random(seed))})
            verify(Oracle(catalog.workload.fields), catalog.program(config))


@pytest.mark.slow("compiles many kernels with g++")
@pytest.mark.parametrize(
    "description",
    [
        {"op": "dense", "m": 130, "n": 136, "k": 264, "dtype": "float16", "residual": True},
        {"op": "dense", "m": 130, "n": 132, "k": 264, "tf32": True, "activation": "gelu"},
        LARGE_CONV | {"input": [2, 9, 9, 32], "dtype": "bfloat16", "bias": True},
    ],
    ids=str,
)
def test_large_tile_in_dynamic_shared_memory_agrees_with_the_reference(
    description, verify, gpu_target
):
    catalog = Catalog(tuner.Workload.from_dict(description), gpu_target)
    tile = {"row_warps": 2, "column_warps": 2, "row_fragments": 4, "column_fragments": 8}
    deepest = max(catalog.knobs[TENSOR_CORES]["depth"].values)
    program = catalog.program(
        catalog.check(catalog.default_of(TENSOR_CORES) | tile | {"depth": deepest, "stages": 3})
    )
    assert launches(program)[0].dynamic_shared == 96 << 10
    verify(Oracle(catalog.workload.fields), program)


@pytest.mark.slow("compiles many kernels")
def test_tf32_rounds_to_the_nearest_and_only_where_it_is_asked_for(address_sanitizer):
    workload = tuner.Workload("dense", m=1, n=1, k=8)
    assert TENSOR_CORES not in Catalog(workload, GPUS[1]).templates
    catalog = Catalog(tuner.Workload.from_dict(workload.to_dict() | {"tf32": True}), GPUS[1])
    inputs = {"x": np.full((1, 8), 1 + 3 * 2**-12, "f4"), "weight": np.ones((1, 8), "f4")}
    y = address_sanitizer.run(catalog.program(catalog.default_of(TENSOR_CORES)), inputs)["y"]
    assert y.item() == 8 * (1 + 2**-10)


def cute_layout(shape, strides):
    """[thread, value] of a CuTe layout, whose first mode moves fastest. Two modes are threads."""
    indices = np.indices(shape[::-1]).reshape(len(shape), -1)[::-1]
    return (np.array(strides) @ indices).reshape(-1, 32).T


# As CUTLASS's mma_traits_sm80.hpp has them, a source other than the emulation's. Each gives the
# places of a thread's values in a column-major matrix: a of 16 x k, b of 8 x k, or 16 x 8 sums.
HALF_FRAGMENTS = ((4, 8, 2, 2, 2), (32, 1, 16, 8, 128)), ((4, 8, 2, 2), (16, 1, 8, 64))
TF32_FRAGMENTS = ((4, 8, 2, 2), (16, 1, 8, 64)), ((4, 8, 2), (8, 1, 32))
SUM_FRAGMENTS = (4, 8, 2, 2), (32, 1, 16, 8)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
def test_emulated_product_has_the_fragments_that_cutlass_gives(dtype, address_sanitizer):
    layouts = TF32_FRAGMENTS if dtype.itemsize == 4 else HALF_FRAGMENTS
    rng, depth = np.random.default_rng(0), 32 // dtype.itemsize
    a, b = rng.integers(-9, 9, (16, depth)), rng.integers(-9, 9, (8, depth))
    inputs = {
        name: np.ascontiguousarray(matrix.ravel("F")[cute_layout(*layout)], dtype.numpy).view("u4")
        for name, matrix, layout in zip("ab", (a, b), layouts, strict=True)
    }
    k = tuner.Builder({n: TensorType(x.shape, "uint32") for n, x in inputs.items()}, {"y": (32, 4)})
    for _ in k.parallel(1, block=32):
        sums = k.variable(constant(0, 4))
        words = ([k[n][k.thread, i] for i in range(x.shape[1])] for n, x in inputs.items())
        multiply_matrices(k, dtype, sums, *words)
        k["y"][k.thread, 0] = sums
    y = address_sanitizer.run(k.finish(), inputs)["y"]
    assert (y == (a @ b.T).ravel("F")[cute_layout(*SUM_FRAGMENTS)]).all()


def test_emulated_load_of_matrices_has_the_layout_that_cutlass_gives(address_sanitizer):
    """In copy_traits_sm75.hpp, thread t names bits 128 t on, and gets bits 32 t + 1024 i on."""
    k = tuner.Builder({"x": (32, 4)}, {"y": (32, 4)})
    for _ in k.parallel(1, block=32):
        rows = k.shared("rows", 32, 4)
        rows[31 - k.thread, 0] = k["x"].load(k.thread, 0, lanes=4)
        k.barrier()
        for i, word in enumerate(load_matrices(k, rows.at(31 - k.thread, 0), 4)):
            k["y"][k.thread, i] = bitcast(word, "float32")
    y = address_sanitizer.run(k.finish(), {"x": np.arange(128, dtype="f4")})["y"]
    assert (y == cute_layout((4, 8, 4), (32, 128, 1024)) // 32).all()


def machine_code(program, target, folder):
    """Its instructions, and what the compiler reports of the first launch."""
    binary = find_nvrtc().compile(print_cuda(program), target.device.isa)
    (folder / "kernel.cubin").write_bytes(binary.image)
    (tool,) = (f for f in importlib.metadata.files("nvidia-cuda-nvdisasm") if f.name == "nvdisasm")
    text = subprocess.check_output([tool.locate(), "-c", folder / "kernel.cubin"], text=True)
    return set(re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]+)", text)), binary.reports["run_0"]


@pytest.mark.slow("compiles large kernels")
@pytest.mark.parametrize("target", GPUS, ids=lambda target: target.device.isa)
@pytest.mark.parametrize(
    ("description", "template", "product"),
    [
        (LARGE | FORMATS["float16"], TENSOR_CORES, "HMMA.16816.F32"),
        (LARGE_CONV | FORMATS["bfloat16"], TENSOR_CORES, "HMMA.16816.F32.BF16"),
        (LARGE_CONV | FORMATS["tf32"], TENSOR_CORES, "HMMA.1688.F32.TF32"),
        (LARGE_CONV, "tuner.cuda_gemm", "FFMA"),
    ],
    ids=["float16", "bfloat16", "tf32", "float32"],
)
def test_machine_code_has_its_instructions(description, template, product, target, tmp_path):
    catalog, is_turing = Catalog(tuner.Workload.from_dict(description), target), target == GPUS[0]
    if is_turing and product.endswith(("BF16", "TF32")):
        assert template not in catalog.templates
        return
    program = catalog.program(catalog.default_of(template))
    instructions, report = machine_code(program, target, tmp_path)

    def has(start):
        return any(instruction.startswith(start) for instruction in instructions)

    assert (product.replace("16816", "1688") if is_turing else product) in instructions
    assert has("LDSM") == has("HMMA") == (template == TENSOR_CORES)
    assert has("LDGSTS") == has("DEPBAR") == (not is_turing)
    assert report["spills"] < 128  # bytes; the compiler may trade a few for occupancy
    assert has("LDL") == bool(report["spills"])
    assert report["shared"] + launches(program)[0].dynamic_shared <= most_shared(target.device)


def test_tensor_cores_are_served_only_after_a_trial_of_that_workload_there(tmp_path, monkeypatch):
    workload, target = tuner.Workload.from_dict(LARGE | FORMATS["float16"]), GPUS[1]
    near = tuner.Workload.from_dict(workload.to_dict() | {"m": 4000})
    catalog, log, lock = Catalog(workload, target), tuner.Log(), tmp_path / "lock"

    def served(asked, device=target.device):
        return tuner.best(asked, device, db=log).config.template

    assert served(workload) == "tuner.cuda_gemm"
    default = make_trial(workload, target, 2e-3, phase=Phase.FINAL)
    config = catalog.default_of(TENSOR_CORES)
    winner = make_trial(workload, target, 1e-3, phase=Phase.FINAL, config=config)
    log.add_device(target.device)
    log.settle([default, winner], default)
    assert served(workload) == TENSOR_CORES
    assert served(near) == served(workload, GPUS[3].device) == "tuner.cuda_gemm"

    write_lock(lock, target, [tuner.best(workload, target.device, db=log)])
    assert Lock(lock).schedule(catalog).config == winner.config
    monkeypatch.setattr(CudaTensorCores, "version", 2)
    assert served(workload) == Lock(lock).schedule(catalog).config.template == "tuner.cuda_gemm"
