"""Has an uploaded model read in a child process, within limits on its memory and time."""

import json
import logging
import os
import subprocess
import threading
from typing import IO, Any

from tuner.core.target import ResolvedTarget
from tuner.measure.lifetime import helper_command
from tuner.server.problems import RefusalError
from tuner.server.settings import Settings

# Reading holds the file, its parsed form, its arrays, and what the passes make of them.
_LEAST_MEMORY, _MEMORY_PER_BYTE = 1 << 30, 8
_SECRETS = ("TUNER_TOKEN", "TUNER_READ_TOKEN", "TUNER_DB", "TUNER_BROKER")

_readers = threading.Semaphore(2)  # at once, which bounds their memory together
logger = logging.getLogger("tuner.server")


def read_model(
    file: IO[bytes], name: str, target: ResolvedTarget, options: dict[str, Any], settings: Settings
) -> dict[str, Any]:
    """Return the body of a model's job, or refuse the model. `options` go to `model_job`."""
    descriptor = file.fileno()  # this also moves a small upload from memory to a file
    memory = _LEAST_MEMORY + _MEMORY_PER_BYTE * file.seek(0, os.SEEK_END)
    file.flush()
    os.lseek(descriptor, 0, os.SEEK_SET)
    orders = {
        "file": descriptor,
        "name": name,
        "device": target.device.to_dict(),
        "threads": target.threads,
        "options": options,
        "plugins": settings.plugins,
        "memory": memory,
    }
    environment = {key: value for key, value in os.environ.items() if key not in _SECRETS}
    try:
        with _readers:
            child = subprocess.run(
                helper_command("tuner.server.model_reader"),
                input=json.dumps(orders).encode(),
                capture_output=True,
                pass_fds=[descriptor],
                env=environment
                | {"OPENBLAS_NUM_THREADS": "1"},  # each thread's buffers would count
                timeout=settings.model_seconds,
            )
    except subprocess.TimeoutExpired:
        raise RefusalError("model", f"reading it takes over {settings.model_seconds:g} s") from None
    too_large = f"needs over {memory >> 20} MiB of memory"
    if child.returncode:
        output = child.stderr[-2000:].decode(errors="replace")
        logger.error("a model's reader ended with status %d: %s", child.returncode, output)
        raise RefusalError("model", f"crashed its reader: it is damaged, or {too_large}")
    answer: dict[str, Any] = json.loads(child.stdout)
    if "job" not in answer:
        raise RefusalError("model", answer.get("problem") or f"reading it {too_large}")
    return dict(answer["job"])
