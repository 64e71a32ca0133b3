"""A program that the cluster starts, kills and starts again."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self


class Program:
    """It has a session of its own, and its output goes to `output`."""

    stop_signal = signal.SIGTERM

    def __init__(
        self,
        command: Sequence[object],
        output: Path,
        environment: Mapping[str, str] | None = None,
        is_ready: Callable[[], object] = lambda: True,
        **options: Any,
    ) -> None:
        self.output = output
        self._command = list(map(str, command))
        self._options = options | {"env": os.environ | dict(environment or {})}
        self._is_ready = is_ready

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> Self:
        with self.output.open("ab") as output:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **self._options,
            )
        deadline = time.monotonic() + 120
        while not self._is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(
                    f"{self._command[0]} did not start:\n{self.output.read_text()[-3000:]}"
                )
            time.sleep(0.1)
        return self

    def stop(self) -> None:
        self.process.send_signal(self.stop_signal)
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self) -> None:
        """As a power cut would: it and all that it has started."""
        for pid in _family(self.process.pid) if self.process.poll() is None else ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


def _family(pid: int) -> list[int]:
    children: list[str] = []
    with suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            children += listing.read_text().split()
    return [pid, *(member for child in children for member in _family(int(child)))]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
