import pytest

from tests.support import require


@pytest.fixture
def source(tmp_path):
    """Writes a file of source code, and returns its path."""
    require("cc")

    def write(text, name="kernel.c"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write
