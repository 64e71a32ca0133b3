"""The parent's handle on a measuring process."""

import json
import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from tuner.core.errors import TuningError
from tuner.core.trial import Status
from tuner.measure.lifetime import helper_command
from tuner.measure.pinning import pin_process

_LONGEST_WAIT = 1e6  # seconds; the system call takes little more
# BLAS computes only the reference, and its idle threads would spin through the timing.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class CandidateError(Exception):
    """A request failed, for a cause that a trial can record."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class ChildProcess:
    """On Linux the child also dies with the thread that made it, so use it from that thread."""

    def __init__(self) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed in `close`
        self._process = subprocess.Popen(
            helper_command("tuner.measure.child"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=os.environ | _ENVIRONMENT,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, timeout: float, /, **arguments: Any) -> Any:
        assert self._process.stdin
        request = json.dumps({"method": method, "arguments": arguments})
        with suppress(BrokenPipeError):  # reading says why the child has gone
            self._process.stdin.write(f"{request}\n".encode())
        answer = json.loads(self._read_line(timeout))
        if "trouble" in answer:
            raise TuningError(answer["trouble"])
        if "status" in answer:
            raise CandidateError(Status(answer["status"]), answer["message"])
        return answer["result"]

    def pin(self, cpus: Collection[int]) -> None:
        pin_process(self._process.pid, cpus)

    def close(self) -> None:
        with self._process, self._output:
            self._process.kill()

    def _read_line(self, timeout: float) -> bytes:
        assert self._process.stdout
        deadline, line = time.monotonic() + min(timeout, _LONGEST_WAIT), b""
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            while not line.endswith(b"\n"):
                if not selector.select(deadline - time.monotonic()):
                    raise CandidateError(Status.TIMEOUT, f"no result within {timeout:.3g} s")
                if not (chunk := self._process.stdout.read(1 << 16)):
                    raise CandidateError(Status.CRASH, self._cause_of_death())
                line += chunk
        return line

    def _cause_of_death(self) -> str:
        code = self._process.wait()
        cause = f"exited with status {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - 500, 0))
        last_words = self._output.read().decode(errors="replace").strip().splitlines()[-1:]
        return "; ".join([f"the measuring process {cause}", *last_words])
