"""tuner's own server and workers, as programs."""

import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from scripts.cluster.program import Program, free_port, listens

TUNER = (sys.executable, "-m", "tuner")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """One that PostgreSQL's user can pass through."""
    with tempfile.TemporaryDirectory(prefix="tuner-cluster-") as name:
        Path(name).chmod(0o711)
        yield Path(name)


class Server(Program):
    """`environment` has its settings, such as TUNER_DB and TUNER_BROKER."""

    def __init__(
        self, folder: Path, environment: dict[str, str], port: int = 0, flags: Sequence[object] = ()
    ) -> None:
        port = port or free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [*TUNER, "serve", "--port", port, *flags]
        super().__init__(command, folder / f"server-{port}.log", environment, lambda: listens(port))


class Worker(Program):
    def __init__(
        self,
        folder: Path,
        environment: dict[str, str],
        *flags: object,
        command: tuple[str, ...] = TUNER,
    ) -> None:
        output = folder / f"worker-{uuid.uuid4().hex[:6]}.log"
        super().__init__([*command, "worker", *flags], output, environment)
