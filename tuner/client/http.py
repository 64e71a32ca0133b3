"""Requests to the service, with time-outs and retries."""

import os
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from tuner.client.wire import Paged, Problem
from tuner.core.errors import InputError, LogError, ServiceDownError

Model = TypeVar("Model", bound=BaseModel)
Page = TypeVar("Page", bound=Paged)

_TIMEOUT = httpx.Timeout(10, connect=2)
_PAUSES = (0.2, 0.8)  # between attempts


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
        self._http = httpx.Client(base_url=url, headers=headers, timeout=_TIMEOUT)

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
        for pause in (*_PAUSES, 0):
            try:
                response = self._http.request(method, path, **options)
            except httpx.RequestError as error:
                cause = str(error) or type(error).__name__
            else:
                if not response.is_server_error:
                    return response
                cause = f"{response.status_code} {response.reason_phrase}"
            time.sleep(pause)
        raise ServiceDownError(f"the service at {self.location} cannot be reached ({cause})")

    def _read(self, answer: type[Model], response: httpx.Response) -> Model:
        try:
            if response.is_success:
                return answer.model_validate_json(response.content)
            problem = Problem.model_validate_json(response.content)
        except ValidationError:
            status = response.status_code
            raise LogError(
                f"{self.location} does not answer as a tuner service ({status})"
            ) from None
        is_callers_fault = response.status_code in (400, 404, 409, 413, 422)
        raise (InputError if is_callers_fault else LogError)(f"{self.location}: {problem.detail}")
