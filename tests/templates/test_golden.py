"""No built-in kernel changes unnoticed. After a change that is meant: `--update-golden`."""

import pytest

from tests.templates import golden
from tuner.templates.built_in import BUILT_IN

NAMES = [template.name for template in BUILT_IN]


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("template", NAMES)
def test_template_generates_the_code_on_record(template, request):
    kernels = golden.present_kernels(template)
    assert kernels, "add a workload for this template to `golden.WORKLOADS`"
    if request.config.getoption("--update-golden"):
        golden.update(template, kernels)
    stored = golden.stored_kernels(template)
    changed = [kernel for kernel in kernels if kernel not in stored]
    assert changed == [], "if the change is meant, run `make test ARGS=--update-golden`"


def test_every_template_on_record_is_still_there():
    assert {path.stem for path in golden.FOLDER.iterdir()} <= set(NAMES)
