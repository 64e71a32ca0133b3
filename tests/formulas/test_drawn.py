"""Random formulas, shapes and configs agree with the reference."""

import random

import pytest

import tuner
from tests.cuda.conftest import address_sanitizer, thread_sanitizer  # noqa: F401
from tests.cuda.gpus import GPUS
from tests.formulas.drawn import drawn
from tests.support import cpu_with
from tuner.codegen.cuda_c import print_cuda
from tuner.codegen.nvrtc import find_nvrtc
from tuner.measure.bench import Bench
from tuner.measure.oracle import Oracle
from tuner.templates.catalog import Catalog

ISAS = [tuner.devices()[0].isa, "wide", "narrow"]


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("seed", range(40))
def test_cpu_kernel_agrees_with_the_reference(seed):
    workload, rng = drawn(seed), random.Random(seed)
    target = cpu_with(rng.choice(ISAS), rng.randint(1, 3))
    catalog, bench = Catalog(workload, target), Bench(Oracle(workload.fields), target)
    for config in (catalog.default, catalog.space.sample(rng)):
        bench.load(catalog.program(config))


@pytest.mark.slow("builds with sanitizers")
@pytest.mark.parametrize("seed", range(100, 116))
def test_cuda_kernel_agrees_with_the_reference(seed, request):
    emulator = request.getfixturevalue("address_sanitizer" if seed % 4 else "thread_sanitizer")
    workload = drawn(seed)
    catalog, oracle = Catalog(workload, GPUS[1]), Oracle(workload.fields)
    program = catalog.program(catalog.space.sample(random.Random(seed)))
    oracle.check(emulator.run(program, oracle.inputs))
    assert find_nvrtc().compile(print_cuda(program), GPUS[1].device.isa).reports
