"""`POST /v1/jobs` with a form, which may bring a model."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from python_multipart.exceptions import FormParserError
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import Message, Receive, Scope

from tuner.client.wire import MAX_BODY_BYTES
from tuner.server.context import Context, Shared
from tuner.server.guard import is_job_form
from tuner.server.job_form import read_form, too_large
from tuner.server.problems import RefusalError
from tuner.server.routes.jobs import IdempotencyKey, submit
from tuner.server.settings import MAX_UPLOADS

_SILENCE_SECONDS = 30  # after which an upload gives up its place
_MOST_FIELDS = 100


class _FormRoute(APIRoute):
    """Leaves any other body to the route that takes JSON, at the same path."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        is_form = scope["type"] == "http" and is_job_form(scope)
        return super().matches(scope) if is_form else (Match.NONE, {})


router = APIRouter(route_class=_FormRoute, include_in_schema=False)


@router.post("/v1/jobs")
async def submit_form(
    request: Request, context: Shared, idempotency_key: IdempotencyKey = None
) -> Response:
    """The upload is a temporary file with no name, which is gone when this returns."""
    most = context.settings.model_bytes + MAX_BODY_BYTES
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large(context)
    if (places := request.app.state.uploads).locked():
        raise RefusalError(None, f"{MAX_UPLOADS} uploads are under way already; try later", 429)
    limited = Request(request.scope, _within_limits(request.receive, most, context))
    try:
        async with places, limited.form(max_files=2, max_fields=_MOST_FIELDS) as form:
            job = await run_in_threadpool(read_form, form, context)
    except (FormParserError, ClientDisconnect):
        raise RefusalError("body", "is not a whole form", 400) from None
    return await run_in_threadpool(submit, job, context, idempotency_key)


def _within_limits(receive: Receive, most: int, context: Context) -> Receive:
    """A body that is sent in chunks has not said how long it is."""
    received = 0

    async def limited() -> Message:
        nonlocal received
        try:
            message = await asyncio.wait_for(receive(), _SILENCE_SECONDS)
        except TimeoutError:
            raise RefusalError("body", f"nothing came for {_SILENCE_SECONDS} s", 408) from None
        if (received := received + len(message.get("body", b""))) > most:
            raise too_large(context)
        return message

    return limited
