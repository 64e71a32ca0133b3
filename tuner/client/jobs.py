"""Submits jobs to the service, and follows them."""

import time
import uuid
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from pydantic import RootModel

from tuner.client import wire
from tuner.client.http import Service
from tuner.client.targets import service_device
from tuner.core.device import Device
from tuner.core.errors import ServiceDownError

_POLL_SECONDS = 0.3
_PATIENCE_SECONDS = 120


class JobClient:
    def __init__(self, address: str) -> None:
        self.service = Service(address)

    def submit(self, **request: Any) -> wire.JobModel:
        headers = {"Idempotency-Key": uuid.uuid4().hex}  # so that a retry makes no second job
        return self.service.post(wire.JobModel, "/v1/jobs", request, headers=headers)

    def latest(self, limit: int) -> list[wire.JobModel]:
        return self.service.get(wire.Jobs, "/v1/jobs", limit=limit).jobs

    def get(self, job: str) -> wire.JobModel:
        return self.service.get(wire.JobModel, _path(job))

    def cancel(self, job: str) -> wire.JobModel:
        return self.service.post(wire.JobModel, f"{_path(job)}/cancel")

    def lock(self, job: str) -> dict[str, Any]:
        """Return the content of a job's lock file."""
        return self.service.get(RootModel[dict[str, Any]], f"{_path(job)}/lock").root

    def device(self, target: str) -> Device:
        """Return the device that the service would give a job with this target."""
        devices = self.service.get(wire.Devices, "/v1/devices").devices
        workers = self.service.get(wire.Workers, "/v1/workers").workers
        live = {worker.device_name for worker in workers}
        return service_device(target, [device.to_device() for device in devices], live)

    def follow(self, job: str) -> Iterator[wire.JobModel]:
        """The job as it goes, to its end, through restarts of the service."""
        heard = time.monotonic()
        while True:
            try:
                current, heard = self.get(job), time.monotonic()
            except ServiceDownError:
                if time.monotonic() > heard + _PATIENCE_SECONDS:
                    raise
                continue
            yield current
            if current.state.is_final:
                return
            time.sleep(_POLL_SECONDS)


def _path(job: str) -> str:
    return f"/v1/jobs/{quote(job, safe='')}"
