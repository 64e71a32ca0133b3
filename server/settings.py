"""How the service is set up, and its limits."""

import ipaddress
from dataclasses import dataclass, field

from tuner.core.errors import InputError

MAX_TENSOR_BYTES = 1 << 30  # of one workload of a job, all together
MAX_QUEUED_JOBS = 1000
MAX_UPLOADS = 8  # being received, or waiting to be read
_SHORTEST_TOKEN = 16


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Without a `broker`, the service measures on its own machine."""

    db: str = field(repr=False)
    host: str = "127.0.0.1"
    port: int = 8000
    broker: str | None = field(default=None, repr=False)
    broker_ca: str | None = None
    plugins: list[str] = field(default_factory=list)
    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    model_bytes: int = 1 << 30  # the largest upload
    model_seconds: float = 60  # for reading one

    def __post_init__(self) -> None:
        if not self.token and not is_loopback(self.host):
            raise InputError(f"set TUNER_TOKEN to listen on {self.host!r}, which others can reach")
        if self.read_token and self.token in (None, self.read_token):
            raise InputError("TUNER_READ_TOKEN needs a different TUNER_TOKEN beside it")
        if not is_loopback(self.host) and any(
            len(token) < _SHORTEST_TOKEN for token in (self.token, self.read_token) if token
        ):
            raise InputError(
                f"a token that others can try needs {_SHORTEST_TOKEN} characters or more"
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
