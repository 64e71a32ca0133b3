import pytest

import tuner
from tuner.core.space import UnionSpace

SPACE = tuner.Space({"tile": [4, 8, 16], "unroll": [1, 2]}, lambda c: c["tile"] * c.unroll <= 16)


def test_space_holds_only_valid_configs():
    assert SPACE.size == 6
    assert len(list(SPACE)) == 5
    assert {"unroll": 2, "tile": 8} in SPACE
    assert {"tile": 16, "unroll": 2} not in SPACE
    assert {"tile": 5, "unroll": 1} not in SPACE


def test_neighbours_differ_in_one_knob_and_thin_out_along_a_long_one():
    space = tuner.Space({"a": range(1000), "b": ["x", "y", "z"]})
    found = [(c.a, c.b) for c in space.neighbours(tuner.Config(a=990, b="x"))]
    assert {(989, "x"), (991, "x"), (478, "x"), (990, "y"), (990, "z")} <= set(found)
    assert len(found) < 20
    assert all((a == 990) != (b == "x") for a, b in found)


def test_config_of_another_space_gets_the_nearest_values():
    assert SPACE.nearest({"tile": 100, "unroll": 2, "other": 1}) == {"tile": 16, "unroll": 2}
    assert SPACE.nearest({"tile": 4}) is None


def test_union_names_the_part_in_each_config():
    union = UnionSpace("template", {"a": SPACE, "b": tuner.Space({"width": [1, 2]})})
    assert union.size == 8
    assert [config.template for config in union] == ["a"] * 5 + ["b"] * 2
    assert {"template": "b", "width": 2} in union
    assert {"template": "b", "tile": 4, "unroll": 1} not in union
    assert {"width": 2} not in union


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"a": []}, "no values"),
        ({"a": 3}, "needs a list"),
        ({"a": [[1]]}, "hashable"),
        ([1], "maps"),
    ],
)
def test_bad_space_is_refused(knobs, message):
    with pytest.raises(tuner.ConfigError, match=message):
        tuner.Space(knobs)
