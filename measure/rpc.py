"""What the service and its workers say to each other through the broker: JSON, and no code."""

import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from amqp.exceptions import AccessRefused, NotAllowed, NotFound
from celery import Celery
from kombu import Exchange, Queue
from pydantic import BaseModel, Field

from tuner.core.errors import InputError
from tuner.core.trial import Cold

TASK = "tuner.measure"
DESCRIBE = "tuner_describe"
TASK_SECONDS = 3600  # after which a task that nobody has taken is dropped


class _ClassicQueue(Queue):  # type: ignore[misc]
    """A durable queue that is made classic, whatever type the broker gives by default.

    A quorum queue takes no priorities, and drops a message that has been delivered often. One that
    is there already is used as it is, since a broker refuses to declare it in any other way.
    """

    def queue_declare(
        self, nowait: bool = False, passive: bool = False, channel: Any = None
    ) -> Any:
        channel = channel or self.channel
        with suppress(NotFound), channel.connection.channel() as probe:  # which NotFound closes
            passive = bool(probe.queue_declare(self.name, passive=True))
        return super().queue_declare(nowait, passive, channel)


def _queue(name: str, **options: Any) -> Queue:
    classic = {"x-queue-type": "classic"}
    return _ClassicQueue(name, Exchange(""), name, durable=True, queue_arguments=classic, **options)


# Not Celery's own result backend: that loses results when the caller restarts.
RESULTS = _queue("tuner.results")


class Task(BaseModel):
    """One config to measure; or, with `final_seconds`, several to compare."""

    id: str  # of the trial too, so that measuring it twice stores it once
    job: str
    workload: dict[str, Any]
    threads: int = Field(ge=1)
    configs: list[dict[str, Any]] = Field(min_length=1)
    versions: dict[str, int]  # of the configs' templates
    cutoff: float | None = None
    cold_cache: Cold = False
    final_seconds: float | None = None
    deaths: int = 0  # of workers that held it, or of their connections
    refusals: int = 0  # by workers that were in trouble


def device_queue(device: str) -> Queue:
    return _queue(f"tuner.device.{device}", max_priority=1)


def send(app: Celery, task: Task, device: str, celery_id: str) -> None:
    """One that has lost its worker goes to the front of the queue."""
    arguments = {"queue": device_queue(device), "task_id": celery_id, "expires": TASK_SECONDS}
    app.send_task(TASK, [task.model_dump()], priority=int(task.deaths > 0), **arguments)


def celery_app(broker: str, ca_file: str | None = None) -> Celery:
    """Return the Celery application for a broker's URL.

    With amqps, the broker's certificate must be from `ca_file`, or a public authority.
    """
    try:
        address = urlsplit(broker)
        is_valid = address.scheme in ("amqp", "amqps") and address.hostname and address.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError("the broker must be a URL such as amqps://USER:PASSWORD@HOST:PORT")
    if ca_file and address.scheme != "amqps":
        raise InputError("a certificate authority was given, but the broker's URL is not amqps://")
    # Left to itself, Celery would accept any certificate.
    tls = {"cert_reqs": ssl.CERT_REQUIRED, "ca_certs": ca_file, "server_hostname": address.hostname}
    app = Celery("tuner", broker=broker, set_as_current=False)
    app.conf.update(
        accept_content=["json"],
        task_serializer="json",
        task_ignore_result=True,
        task_acks_late=True,
        task_reject_on_worker_lost=True,
        worker_prefetch_multiplier=1,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        broker_use_ssl=tls if address.scheme == "amqps" else None,
        broker_transport_options={"confirm_publish": True},
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
    )
    return app


def check_broker(app: Celery) -> None:
    """Refuse what waiting will not cure. A broker that is only down is waited for."""
    try:
        with app.connection_for_write() as connection:
            connection.transport.establish_connection().close()
    except (AccessRefused, NotAllowed):
        raise InputError(
            "the broker refused the user, password or virtual host in its URL"
        ) from None
    except (ssl.SSLCertVerificationError, FileNotFoundError) as error:
        raise InputError(f"cannot verify the broker's certificate: {error}") from None
    except OSError:
        return
