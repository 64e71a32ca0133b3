import pytest

import tuner
from tests.plugins.faulty import Double, Faulty


def test_taken_names_are_refused():
    with pytest.raises(tuner.InputError, match="'double' is already registered"):
        tuner.register_op(Double)
    with pytest.raises(tuner.InputError, match="'faulty' is already registered"):
        tuner.register_template(Faulty)


def test_every_public_name_loads():
    assert all(getattr(tuner, name).__name__ == name for name in tuner.__all__)
