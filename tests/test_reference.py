"""docs/reference.md lists every public name, with the arguments that the code has."""

import ast
import inspect
import re

import pytest

import tuner
from tests.support import ROOT
from tuner import formula

PAGE = (ROOT / "docs" / "reference.md").read_text()
MODULES = {"tuner": tuner, "f": formula}
PUBLIC = [f"{prefix}.{name}" for prefix, module in MODULES.items() for name in module.__all__]
# Code such as `tuner.build(...)`, `f.sum(...)` or `Kernel.bind(...)`, which may span lines.
SIGNATURES = dict(re.findall(r"`((?:tuner|f|[A-Z]\w+)\.\w+)\(([^`]*)\)`", PAGE))


def find(dotted_name):
    owner, name = dotted_name.split(".")
    return getattr(MODULES.get(owner) or getattr(tuner, owner), name)


def written_parameters(text):
    arguments = ast.parse(f"def function({text}): pass").body[0].args
    parameters = [*arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [parameter.arg for parameter in parameters if parameter]


def test_every_public_name_is_on_the_page():
    assert [name for name in PUBLIC if not re.search(rf"`{re.escape(name)}[`(]", PAGE)] == []


def test_every_public_function_has_a_signature():
    functions = [name for name in PUBLIC if not inspect.isclass(find(name))]
    assert [name for name in functions if name not in SIGNATURES] == []


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_has_the_argument_names_of_the_code(name):
    actual = [each for each in inspect.signature(find(name)).parameters if each != "self"]
    assert written_parameters(SIGNATURES[name]) == actual
