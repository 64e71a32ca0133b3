"""Runs the service: uvicorn here, and the job runner in a process of its own.

The search is Python that holds the GIL. Apart, it can never keep a look-up waiting.
"""

import dataclasses
import gc
import json
import logging
import socket
import subprocess
import threading
import time
import uuid

import uvicorn

from tuner.core.errors import TunerError
from tuner.db.log import Log
from tuner.measure.lifetime import helper_command
from tuner.measure.rpc import celery_app, check_broker
from tuner.runtime.cpu.host import allowed_cpus
from tuner.runtime.devices import devices
from tuner.search.cost_model import require_xgboost
from tuner.server.app import create_app
from tuner.server.settings import Settings

logger = logging.getLogger("tuner.server")


def serve(settings: Settings) -> None:
    try:
        require_xgboost()
    except TunerError as error:  # look-ups and the other strategies do without it
        logger.warning("%s", error)
    if settings.broker:
        check_broker(celery_app(settings.broker, settings.broker_ca))
    with _listen(settings) as listener, Log(settings.db) as log:
        log.create()
        for device in [] if settings.broker else devices():
            log.add_device(device)
        threading.Thread(target=_keep_runner, args=(settings,), daemon=True).start()

        app = create_app(settings, log, is_stopping=lambda: server.should_exit)
        server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=5)
        )
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        where = "workers measure" if settings.broker else "this machine measures"
        logger.info(
            "serving http://%s:%d/ from %s; %s",
            host,
            listener.getsockname()[1],
            log.location,
            where,
        )
        gc.freeze()  # or each full collection, mid look-up, walks all that has been imported
        server.run([listener])


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        cause = (error.strerror or str(error)).split(" (while")[0]
        raise TunerError(
            f"cannot listen on {settings.host} port {settings.port}: {cause}"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _keep_runner(settings: Settings) -> None:
    """The runner dies with this thread. Its secrets go by a pipe, where `ps` cannot show them."""
    orders = json.dumps({"settings": dataclasses.asdict(settings), "holder": uuid.uuid4().hex})
    while True:
        # Left to itself it would inherit this thread's CPUs, which OpenMP may have cut to one.
        command = helper_command("tuner.server.runner", allowed_cpus())
        ended = subprocess.run(command, input=orders, text=True, start_new_session=True)
        logger.error("the job runner ended with status %d; starting it again", ended.returncode)
        time.sleep(1)
