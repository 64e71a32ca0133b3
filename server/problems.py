"""Every failure leaves as `{"detail": ..., "field": ...}`."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tuner.core.blame import describe_error, users_line
from tuner.core.errors import LogError, TunerError

logger = logging.getLogger("tuner.server")


class RefusalError(Exception):
    """A request is wrong in one field."""

    def __init__(self, field: str | None, cause: object, status: int = 422) -> None:
        self.response = problem(status, f"{field}: {cause}" if field else str(cause), field)


class AsciiJson(Response):
    """Escaped, so that any text a request brought can be sent back."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


def problem(
    status: int, detail: str, field: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    return AsciiJson({"detail": detail[:1000], "field": field and field[:200]}, status, headers)


def field_name(path: Sequence[object]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(
        "."
    )


def first_refusal(errors: Sequence[Mapping[str, Any]]) -> RefusalError:
    """Return the most telling of pydantic's complaints about a request."""
    # A misspelt field comes first: it is usually why another one is missing.
    first = min(errors, key=lambda found: found["type"] != "extra_forbidden")
    if first["type"] == "json_invalid":
        return RefusalError("body", f"is not valid JSON: {first['ctx']['error']}", 400)
    cause = first["msg"].removeprefix("Value error, ")
    return RefusalError(field_name(first["loc"]) or "body", cause)


def handle_problems(app: FastAPI) -> None:
    @app.exception_handler(RefusalError)
    async def refused(request: Request, error: RefusalError) -> Response:
        return error.response

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return first_refusal(
            [{**found, "loc": found["loc"][1:]} for found in error.errors()]
        ).response

    @app.exception_handler(HTTPException)
    async def unroutable(request: Request, error: HTTPException) -> Response:
        return problem(error.status_code, error.detail, headers=error.headers)

    @app.exception_handler(LogError)
    async def unavailable(request: Request, error: LogError) -> Response:
        logger.error("%s", error)
        return problem(503, "the log's database is unavailable", headers={"Retry-After": "2"})

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        """A plug-in's fault is told, and is not worth a retry. The journal has the traceback."""
        if isinstance(error, TunerError) or users_line(error):
            return problem(422, describe_error(error))
        return problem(500, "the service has failed; its journal says how")
