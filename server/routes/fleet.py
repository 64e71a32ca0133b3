"""The fleet, and the service's own health."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from tuner.client import wire
from tuner.server import metrics
from tuner.server.context import Shared
from tuner.server.problems import AsciiJson

router = APIRouter(tags=["fleet"])


@router.get("/v1/devices", response_model=wire.Devices)
def list_devices(context: Shared) -> Response:
    """Every device that the log knows, whether or not a worker has it now."""
    return AsciiJson({"devices": [{"name": d.name, **d.to_dict()} for d in context.log.devices()]})


@router.get("/v1/workers", response_model=wire.Workers)
def list_workers(context: Shared) -> Response:
    """Those that answered in the last few seconds."""
    return AsciiJson({"workers": context.log.lease.workers()})


@router.get("/healthz")
def health(context: Shared) -> dict[str, str]:
    """200 while the log can be read. It needs no token."""
    context.log.lease.workers()
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
def prometheus(context: Shared) -> Response:
    return Response(metrics.render(context.log), media_type=metrics.CONTENT_TYPE)
