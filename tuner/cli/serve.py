"""`tuner serve`."""

import os
from typing import Annotated

import typer

from tuner.cli import options
from tuner.core.durations import parse_duration
from tuner.core.extras import require_extra


def serve(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs $TUNER_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N")] = 8000,
    db: options.Db = None,
    broker: options.Broker = None,
    broker_ca: options.BrokerCa = None,
    plugin: options.Plugins = None,
    max_model_size: Annotated[
        int, typer.Option(min=1, max=2047, metavar="MIB", help="The largest model to take.")
    ] = 1024,
    max_model_time: Annotated[
        str, typer.Option(metavar="TIME", help="The longest that reading a model may take.")
    ] = "60s",
) -> None:
    """Run the service. Without a broker, it measures on this machine."""
    require_extra("server", "fastapi", "fastapi_offline", "uvicorn", "prometheus_client", "celery")
    require_extra("server", "python_multipart")
    from tuner.db.address import default_address
    from tuner.measure.journal import start_journal
    from tuner.server.serve import serve
    from tuner.server.settings import Settings

    token, read_token = (
        os.environ.get(name, "").strip() or None for name in ("TUNER_TOKEN", "TUNER_READ_TOKEN")
    )
    start_journal()
    serve(
        Settings(
            db=db or default_address(),
            host=host,
            port=port,
            broker=broker,
            broker_ca=broker_ca,
            plugins=plugin or [],
            token=token,
            read_token=read_token,
            model_bytes=max_model_size << 20,
            model_seconds=parse_duration("--max-model-time", max_model_time),
        )
    )
