"""Stands in front of every route: tokens, other origins, and the size of a body."""

import hmac
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tuner.client.wire import MAX_BODY_BYTES
from tuner.server.problems import problem
from tuner.server.settings import Settings, is_loopback

# What a build does, although it is a POST.
_READERS_MAY_POST = ("/v1/schedules/lookup", "/v1/misses")
_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cache-control", b"no-cache"),  # or after an upgrade, a browser mixes old scripts with new
]


def is_job_form(scope: Scope) -> bool:
    """Return whether a request submits a job as a form, and not as JSON."""
    is_form = Headers(scope=scope).get("content-type", "").lower().startswith("multipart/form-data")
    return is_form and (scope["method"], scope["path"]) == ("POST", "/v1/jobs")


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        request, body = Request(scope), bytearray()
        refusal = self._foreign(request) or self._unauthorised(request)
        if not refusal and is_job_form(scope):  # its route streams it, within limits of its own
            return await self._app(scope, receive, send_with_headers)
        is_long = int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES
        while not refusal and not is_long:
            message = await receive()
            body += message.get("body", b"")
            is_long = len(body) > MAX_BODY_BYTES
            if not message.get("more_body"):
                break
        if is_long:
            refusal = refusal or problem(413, f"body: is over {MAX_BODY_BYTES} bytes", "body")
        if body and not request.headers.get("content-type", "").lower().startswith(
            "application/json"
        ):
            refusal = refusal or problem(415, "body: needs Content-Type: application/json", "body")

        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await (refusal or self._app)(scope, replay, send_with_headers)

    def _foreign(self, request: Request) -> Response | None:
        """A page elsewhere can make a browser send requests here, or point its own name here."""
        headers, host = request.headers, request.headers.get("host", "")
        with suppress(ValueError):
            if not self._settings.token and not is_loopback(urlsplit(f"//{host}").hostname or ""):
                return problem(403, "without a token, the service answers only to localhost")
            is_link = headers.get("sec-fetch-mode") == "navigate" and request.method == "GET"
            is_own_site = is_link or headers.get("sec-fetch-site", "none") in (
                "same-origin",
                "none",
            )
            if is_own_site and urlsplit(headers.get("origin", f"//{host}")).netloc == host:
                return None
        return problem(403, "requests from another origin are refused")

    def _unauthorised(self, request: Request) -> Response | None:
        path, settings = request.scope["path"], self._settings
        if not settings.token or not path.startswith(("/v1", "/metrics")):
            return None
        scheme, _, given = request.headers.get("authorization", "").partition(" ")

        def matches(token: str | None) -> bool:
            # A header's bytes were read as Latin-1, and may have been meant as that or as UTF-8.
            readings = given.encode(), given.encode("latin-1")
            return bool(token) and any(
                hmac.compare_digest(r, str(token).encode()) for r in readings
            )

        if scheme.lower() != "bearer" or not (
            matches(settings.token) or matches(settings.read_token)
        ):
            cause = "the token is wrong: check" if given else "a valid token is needed: set"
            return problem(401, f"{cause} TUNER_TOKEN", headers={"WWW-Authenticate": "Bearer"})
        if (
            matches(settings.token)
            or request.method in ("GET", "HEAD")
            or path in _READERS_MAY_POST
        ):
            return None
        return problem(403, "this token may only read")
