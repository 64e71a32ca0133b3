import sys
import threading
from contextlib import ExitStack

import pytest
import uvicorn

import tuner
from scripts.cluster.program import free_port
from scripts.cluster.service import Server, Worker
from tests.server.api import Api
from tests.support import ROOT, wait_until
from tuner.measure import rpc
from tuner.server.app import create_app
from tuner.server.settings import Settings


@pytest.fixture
def running():
    """Starts a program, or opens a client, for the length of the test."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def server(running, tmp_path):
    """`tuner serve` with no options."""
    return running(Server(tmp_path, {}))


@pytest.fixture
def routes_only(target):
    """Serves the routes on a thread, with no job runner. Returns their address."""
    with ExitStack() as stack:

        def start(db, **settings):
            log, port = stack.enter_context(tuner.Log(db)), free_port()
            log.add_device(target.device)
            app = create_app(Settings(db=str(db), **settings), log)
            server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None))
            thread = threading.Thread(target=server.run)
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            wait_until(lambda: server.started)
            return f"http://127.0.0.1:{port}"

        yield start


@pytest.fixture
def api(routes_only, database, running):
    return running(Api(routes_only(database)))


@pytest.fixture
def broker(rabbitmq):
    with rpc.celery_app(rabbitmq.url).connection_for_write() as connection:
        for queue in (rpc.RESULTS, rpc.device_queue(tuner.devices()[0].name)):
            queue(connection).delete()
    return {"TUNER_BROKER": rabbitmq.url}


@pytest.fixture
def start_worker(running, tmp_path, broker):
    def start(*flags, before=None, **environment):
        """`before` is Python that runs in the worker first."""
        script = f"{before}\nfrom tuner.cli.main import main; main()"
        command = {"command": (sys.executable, "-c", script)} if before else {}
        settings = broker | {"PYTHONPATH": str(ROOT)} | environment
        return running(Worker(tmp_path, settings, *flags, **command))

    return start
