"""Requests to the service, with time-outs and retries."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from urllib.request import proxy_bypass

import httpx
from pydantic import BaseModel, ValidationError

from tuner.client.wire import Paged, Problem
from tuner.core.errors import InputError, LogError, ServiceDownError

Model = TypeVar("Model", bound=BaseModel)
Page = TypeVar("Page", bound=Paged)

_TIMEOUT = httpx.Timeout(10, connect=2)
_PAUSES = (0.2, 0.8)  # between attempts
_LONGEST_PAUSE = 3.0  # whatever Retry-After asks: a build is waiting
_TRY_AGAIN = (408, 425, 429)
_ENVIRONMENT = (
    "ALL_PROXY",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
)


class Service:
    """Every route is safe to repeat. The bearer token is `TUNER_TOKEN`, else `TUNER_READ_TOKEN`."""

    def __init__(self, address: str) -> None:
        try:
            url = httpx.URL(address)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError("the service's address must be a URL such as https://HOST:PORT")
        token = (os.environ.get("TUNER_TOKEN") or os.environ.get("TUNER_READ_TOKEN") or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("the token must be printable ASCII")
        self.location = str(url.copy_with(userinfo=b"", query=None)).rstrip("/")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            self._http = httpx.Client(base_url=url, headers=headers, timeout=_TIMEOUT)
        except (httpx.InvalidURL, ImportError, OSError, ValueError) as error:
            # Its message may quote a proxy's URL, password and all.
            cause = re.sub(r"\S*(://|@)\S*", "...", str(error).split(". ")[0])
            raise InputError(f"cannot use {_variables_set(_ENVIRONMENT)}: {cause}") from None
        proxy = _variables_set([f"{url.scheme}_PROXY", "ALL_PROXY"])
        self._route = (
            f" through the proxy in {proxy}" if proxy and not proxy_bypass(url.host) else ""
        )

    def close(self) -> None:
        self._http.close()

    def get(self, answer: type[Model], path: str, **query: Any) -> Model:
        given = {name: value for name, value in query.items() if value is not None}
        return self._read(answer, self._send("GET", path, params=given))

    def post(self, answer: type[Model], path: str, body: Any = None, **options: Any) -> Model:
        return self._read(answer, self._send("POST", path, json=body, **options))

    def pages(self, answer: type[Page], path: str, **query: Any) -> Iterator[Page]:
        yield (page := self.get(answer, path, **query))
        while page.next is not None:
            yield (page := self.get(answer, path, **query, cursor=page.next))

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        for pause in (*_PAUSES, None):
            asked_pause = 0.0
            try:
                response = self._http.request(method, path, **options)
            except httpx.RequestError as error:
                cause = str(error) or type(error).__name__
            except UnicodeError:  # a host's name is first encoded when it is looked up
                problem = f"cannot reach {self.location}{self._route}: a host's name is not valid"
                raise InputError(problem) from None
            else:
                status, retry_after = response.status_code, response.headers.get("retry-after", "")
                if not (response.is_server_error or status in _TRY_AGAIN):
                    return response
                if status == 429 and path == "/v1/jobs" and _problem(response):
                    return response  # the service's own: its queue is full
                cause = f"{status} {response.reason_phrase}"
                asked_pause = float(retry_after) if retry_after.isdecimal() else 0.0
            if pause is not None:
                time.sleep(max(pause, min(asked_pause, _LONGEST_PAUSE)))
        raise ServiceDownError(
            f"the service at {self.location} cannot be reached{self._route} ({cause})"
        )

    def _read(self, answer: type[Model], response: httpx.Response) -> Model:
        status = response.status_code
        if response.is_success:
            with suppress(ValidationError):
                return answer.model_validate_json(response.content)
        elif response.next_request:
            # It is not followed: that would turn a POST into a GET, or hand the token to another.
            moved = str(response.next_request.url.copy_with(userinfo=b"", query=None))
            moved = moved.removesuffix(
                response.url.path.removeprefix(self._http.base_url.path[:-1])
            )
            advice = "if the service is there, give that address"
            raise LogError(f"{self.location} redirects to {moved} ({status}); {advice}")
        elif problem := _problem(response):
            is_callers_fault = status in (400, 404, 409, 413, 422)
            kind = InputError if is_callers_fault else LogError
            raise kind(f"{self.location}: {problem.detail}")
        raise LogError(
            f"{self.location} does not answer as a tuner service{self._route} "
            f"({status} {response.reason_phrase})"
        )


def _problem(response: httpx.Response) -> Problem | None:
    with suppress(ValidationError):
        return Problem.model_validate_json(response.content)
    return None


def _variables_set(names: Sequence[str]) -> str:
    """Which of some environment variables are set, in either letter case."""
    wanted = {name.upper() for name in names}
    return " or ".join(
        sorted(n for n, value in os.environ.items() if value and n.upper() in wanted)
    )
