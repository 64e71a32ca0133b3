"""The package's modules import each other in one direction."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


@pytest.mark.slow("reads every module")
def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    graph = grimp.build_graph("tuner", cache_dir=None)
    importers = {
        module: graph.find_modules_that_directly_import(module) for module in graph.modules
    }
    try:
        TopologicalSorter(importers).prepare()
    except CycleError as error:
        raise AssertionError(" imports ".join(error.args[1])) from None
