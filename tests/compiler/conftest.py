import warnings
from collections import defaultdict

import pytest


@pytest.fixture(scope="session")
def cases():
    """ONNX's own test cases of one node, by its operator."""
    from onnx.backend.test.case.node import collect_testcases

    found = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases(None):
            if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
                found[case.model.graph.node[0].op_type].append(case)
    return found
