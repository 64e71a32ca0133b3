"""NEON code, cross-compiled and run under qemu-user."""

import dataclasses
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tuner
from tests.support import cpu_with, require, sampled_configs
from tuner.codegen.llvm_module import pack_symbol, print_llvm
from tuner.codegen.machine_code import object_code
from tuner.measure.oracle import Oracle
from tuner.runtime.poison import poison
from tuner.templates.built_in import BUILT_IN
from tuner.templates.catalog import Catalog

CONV = {"op": "group_conv2d", "kernel": 3, "padding": 1, "bias": True}
WORKLOADS = [
    {"op": "dense", "m": 13, "n": 37, "k": 201, "bias": True, "activation": "gelu"},
    {"op": "dense_in_place", "m": 3, "n": 37, "k": 201},
    {"op": "dense_in_place", "m": 3, "n": 37, "k": 201, "outputs_first": True},
    CONV
    | {
        "input": [1, 9, 11, 20],
        "out_channels": 18,
        "groups": 2,
        "layout": "NHWC",
        "activation": "silu",
    },
    CONV | {"input": [1, 7, 9, 14], "out_channels": 14, "groups": 7, "layout": "NHWC", "stride": 2},
    CONV
    | {"input": [1, 5, 5, 12], "out_channels": 22, "layout": "NHWC", "kernel": 1, "padding": 0},
    CONV
    | {"input": [2, 6, 9, 19], "out_channels": 9, "groups": 3, "stride": 2, "activation": "relu6"},
    CONV | {"input": [1, 7, 9, 16], "out_channels": 18, "layout": "NHWC"},
    CONV | {"input": [1, 32, 7, 9], "out_channels": 34, "stride": 2},
    CONV | {"input": [1, 6, 19, 5], "out_channels": 3, "layout": "NHWC"},
    {"op": "attention", "query": [2, 2, 7, 10], "mask": [2, 1, 7, 7], "causal": True},
    {"op": "conv1d", "input": [1, 19, 9], "out_channels": 2, "kernel": 3, "layout": "NWC"},
    {"op": "conv1d", "input": [1, 19, 9], "out_channels": 9, "kernel": 3, "layout": "NWC"}
    | {"groups": 9},
    {"op": "append", "past": [5, 2, 3, 6], "new": [2, 2, 3, 6]},
    {"op": "cumulative_sum", "input": [3, 5, 7], "axis": 1},
    {"op": "conv_chain", "input": [1, 6, 9, 5], "channels": 18, "out_channels": 7, "kernel": 3},
    {"op": "einsum", "equation": "bqd,bkd->bqk", "shapes": [[2, 7, 21], [2, 10, 21]]},
    {"op": "adaptive_max_pool", "input": [1, 13, 13, 23], "output_size": 4, "layout": "NHWC"},
    {"op": "adaptive_avg_pool", "input": [1, 3, 9, 11, 37], "output_size": [2, 3, 4]},
    {"op": "add", "shapes": [[3, 21], [21]], "activation": "relu6"},
    {"op": "concatenate", "shapes": [[3, 5], [3, 10]], "axis": 1},
    {"op": "transpose", "input": [2, 9, 11]},
    {"op": "softmax", "input": [3, 23], "axis": 1},
    {"op": "max_pool", "input": [1, 7, 7, 10], "kernel": 3, "channels_last": True},
    {"op": "roi_align", "shapes": [[1, 6, 5, 7], [3, 4]], "output_size": 2},
    {"op": "gather", "table": [9, 21], "indices": [3, 2]},
    {"op": "cast", "input": [3, 21], "dtype": "int64", "to": "float32"},
    {"op": "depth_windows", "input": [1, 5, 3, 3, 6], "kernel": 3},
    {"op": "dense", "m": 9, "n": 37, "k": 70, "dtype": "uint8", "weight_dtype": "int8"},
    {"op": "dense", "m": 9, "n": 37, "k": 96, "weight_dtype": "int4", "quantize_input": "block"},
    {"op": "dense", "m": 2, "n": 37, "k": 70, "weight_dtype": "int8", "bias": True},
    {"op": "dense", "m": 9, "n": 37, "k": 70, "dtype": "bfloat16"},
    CONV
    | {"input": [1, 9, 9, 16], "out_channels": 16, "groups": 4, "layout": "NHWC", "dtype": "int8"},
    CONV
    | {"input": [1, 9, 9, 18], "out_channels": 20, "groups": 1, "stride": 1}
    | {"layout": "NHWC", "dtype": "int8"},
    {"op": "gather_blocks", "weight": [21, 32], "indices": [3, 2], "scale_dtype": "float16"},
]
NEON = cpu_with("neon")


def test_workloads_reach_every_template():
    catalogs = (Catalog(tuner.Workload.from_dict(workload), NEON) for workload in WORKLOADS)
    built_in = {template.name for template in BUILT_IN if template.kind == "cpu"}
    assert {name for catalog in catalogs for name in catalog.templates} == built_in


EVERY = [*map(tuner.Workload.from_dict, WORKLOADS)]


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("workload", EVERY, ids=str)
def test_neon_kernel_agrees_with_the_reference(workload, tmp_path):
    check(workload, NEON, tmp_path)


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize(
    "workload",
    [w for w in EVERY if "int8" in w.dtype or getattr(w, "quantize_input", "") == "block"],
    ids=str,
)
def test_integer_kernel_uses_the_dot_product(workload, tmp_path):
    device = dataclasses.replace(NEON.device, features=("dotprod",))
    target = dataclasses.replace(NEON, device=device)
    check(workload, target, tmp_path)
    catalog = Catalog(workload, target)
    assert "sdot" in print_llvm(catalog.program(catalog.default), device.instruction_set, False)


def check(workload, target, tmp_path):
    require("aarch64-linux-gnu-gcc")
    require("qemu-aarch64")
    catalog, oracle, isa = (
        Catalog(workload, target),
        Oracle(workload.fields),
        target.device.instruction_set,
    )
    link = [
        "aarch64-linux-gnu-gcc",
        "-static",
        Path(__file__).with_name("run_kernel.c"),
        "pack.c",
        "kernel.o",
    ]
    for config in sampled_configs(catalog, samples=3):
        program = catalog.program(config)
        (tmp_path / "kernel.o").write_bytes(
            object_code(print_llvm(program, isa, parallel=False), isa)
        )
        calls = (f"void {name}(long *); {name}(t);" for name in map(pack_symbol, program.packers))
        (tmp_path / "pack.c").write_text(f"void pack(long *t) {{ {' '.join(calls)} }}")
        given = {buffer: oracle.inputs[name] for name, buffer in program.inputs.items()}
        for buffer in program.buffers:
            poison(blank := np.empty(buffer.type.extents(), buffer.type.dtype.numpy))
            given.get(buffer, blank).tofile(tmp_path / buffer.name)
        subprocess.run(link, cwd=tmp_path, check=True)
        subprocess.run(
            ["qemu-aarch64", "a.out", *(b.name for b in program.buffers)], cwd=tmp_path, check=True
        )
        y = np.fromfile(tmp_path / "y", oracle.output_dtypes["y"].numpy)
        oracle.check({"y": y.reshape(oracle.shapes["y"])})
