"""The parent's handle on a measuring process."""

import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.core.errors import TuningError
from tuner.core.trial import Status
from tuner.measure.definitions import describe_catalog
from tuner.measure.lifetime import helper_command
from tuner.measure.pinning import pin_process
from tuner.measure.watchdog import POLL_SECONDS, Watchdog
from tuner.runtime.code_cache import SIZE_VARIABLE
from tuner.runtime.cpu.openmp import BINDING_VARIABLES
from tuner.templates.catalog import Catalog
from tuner.user_code.c_compiler import SCRATCH_VARIABLE

_OPENING_SECONDS = 60  # to start Python, and import a plug-in
_PIPE_BYTES = 1 << 20  # so that it can answer several requests before any answer is read
_ENVIRONMENT = {
    # BLAS computes only the reference, and its idle threads would spin through the timing.
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Candidates would flood the code cache, and a faulty one may damage this process's memory.
    SIZE_VARIABLE: "0",
}


class CandidateError(Exception):
    """A request failed, for a cause that a trial can record."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


def timed_out(seconds: float) -> CandidateError:
    return CandidateError(Status.TIMEOUT, f"no result within {seconds:.3g} s")


class ChildProcess:
    """Starts a measuring process, and sends it requests.

    On Linux the child also dies with the thread that made it, so use it from that thread.

    The `watchdog` may end any call by raising. The child is then still at work, so close it.
    """

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed in `close`
        # The child makes it on first use.
        self._scratch = Path(tempfile.gettempdir(), f"tuner-{uuid.uuid4().hex}")
        self._process = subprocess.Popen(
            helper_command("tuner.measure.child"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=_environment() | {SCRATCH_VARIABLE: str(self._scratch)},
            bufsize=0,
            # Ctrl-C is for the parent to handle. The group stays in this session, so that the
            # system hangs up on a child that is orphaned while paused, which cannot end itself.
            process_group=0,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._answers = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(self._requests, False)  # it may be paused, or waiting to be read
        with suppress(AttributeError, OSError):
            fcntl.fcntl(self._answers, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._unsent, self._unread, self._has_ended = b"", b"", False

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, timeout: float, /, **arguments: Any) -> Any:
        self.request(method, **arguments)
        return self.answer(timeout)

    def request(self, method: str, /, **arguments: Any) -> None:
        """Ask without waiting. Answers come in the order of the requests."""
        self._unsent += f"{json.dumps({'method': method, 'arguments': arguments})}\n".encode()
        self._send()

    def has_answer(self, seconds: float = 0) -> bool:
        """Whether a whole answer has come, or the process has died, after one wait for output."""
        if b"\n" not in self._unread and not self._has_ended:
            poll = select.poll()
            poll.register(self._answers, select.POLLIN)
            if self._unsent:
                poll.register(self._requests, select.POLLOUT)
            if self._answers in dict(poll.poll(1000 * max(seconds, 0))):
                chunk = os.read(self._answers, _PIPE_BYTES)
                self._unread, self._has_ended = self._unread + chunk, not chunk
            self._send()
        return b"\n" in self._unread or self._has_ended

    def is_answering(self, seconds: float, watchdog: Watchdog | None = None) -> bool:
        """Wait up to so long for it to answer, or to die."""
        deadline = time.monotonic() + seconds
        while True:
            (watchdog or self._watchdog).check()
            if self.has_answer(min(deadline - time.monotonic(), POLL_SECONDS)):
                return True
            if time.monotonic() >= deadline:
                return False

    def answer(self, timeout: float) -> Any:
        answer = json.loads(self._read_line(timeout))
        if "trouble" in answer:
            raise TuningError(answer["trouble"])
        if "status" in answer:
            raise CandidateError(Status(answer["status"]), answer["message"])
        return answer["result"]

    def open(self, catalog: Catalog) -> None:
        """Wait for it to start, and to import the catalog's op and templates."""
        self.call("open", _OPENING_SECONDS, catalog=describe_catalog(catalog))

    def pin(self, cpus: Collection[int]) -> None:
        pin_process(self._process.pid, cpus)

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def close(self) -> None:
        with self._process, self._output:
            self._signal(signal.SIGKILL)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _signal(self, number: int) -> None:
        """Signal its whole group, which holds any compiler that it has started."""
        if self._process.returncode is None:  # else its number may be another's by now
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def _send(self) -> None:
        try:
            if self._unsent:
                self._unsent = self._unsent[os.write(self._requests, self._unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # reading says why the child has gone
            self._unsent = b""

    def _read_line(self, timeout: float) -> bytes:
        if not self.is_answering(timeout):
            raise timed_out(timeout)
        line, is_whole, self._unread = self._unread.partition(b"\n")
        if not is_whole:
            raise CandidateError(Status.CRASH, self._cause_of_death())
        return line

    def _cause_of_death(self) -> str:
        code = self._process.wait()
        cause = f"exited with status {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - 500, 0))
        last_words = self._output.read().decode(errors="replace").strip().splitlines()[-1:]
        return "; ".join([f"the measuring process {cause}", *last_words])


def _environment() -> dict[str, str]:
    """The child is pinned to the cores that are locked for it, which OpenMP must not overrule."""
    kept = {name: value for name, value in os.environ.items() if name not in BINDING_VARIABLES}
    return kept | _ENVIRONMENT
