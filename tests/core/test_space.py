import random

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


def test_neighbour_differs_in_one_knob():
    rng, config = random.Random(0), tuner.Config(tile=8, unroll=1)
    for _ in range(50):
        assert len(SPACE.mutate(config, rng).items() - config.items()) == 1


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
