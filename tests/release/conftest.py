import json

import pytest

from tests.release.record import releases


@pytest.fixture(params=releases(), ids=lambda folder: folder.name)
def release(request):
    """The folder of what a release recorded."""
    return request.param


@pytest.fixture
def recorded(release):
    return lambda name: json.loads((release / f"{name}.json").read_text())
