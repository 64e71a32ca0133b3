"""What routes share: the log, and the reading of workloads and targets from a request."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query, Request

from tuner.client import wire
from tuner.client.targets import service_device
from tuner.core.device import Device
from tuner.core.errors import TargetError, WorkloadError
from tuner.core.target import ResolvedTarget, Target
from tuner.db.browse import Terms
from tuner.db.log import Log
from tuner.files.values import parse_value
from tuner.formats import MAX_LABEL, Name, storable
from tuner.ops.workload import Workload
from tuner.runtime.devices import resolve
from tuner.server.problems import RefusalError
from tuner.server.settings import Settings

Item = TypeVar("Item")
PageSize = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[int | None, Query(ge=0, lt=2**31, description="The `next` of the page before.")]
OptionalName = Annotated[Name | None, Query()]

_LONGEST_SEARCH, _MOST_TERMS = 1000, 32


@dataclass
class Context:
    settings: Settings
    log: Log
    _devices: dict[str, Device] = field(default_factory=dict)

    def device(self, name: str, field: str = "target") -> Device:
        # A record never changes, except that a CPU's may gain the features that it left out.
        cached = self._devices.get(name)
        if cached is None or not (cached.gpu or cached.features):
            self._devices = {device.name: device for device in self.log.devices()}
        if name in self._devices:
            return self._devices[name]
        live = {worker["device_name"] for worker in self.log.lease.workers()}
        try:
            return service_device(name, list(self._devices.values()), live)
        except TargetError as error:
            raise RefusalError(field, error) from None

    def target(self, request: wire.Targeted) -> ResolvedTarget:
        record = getattr(request, "device", None)
        device = record.to_device() if record else self.device(request.target)
        # This machine's affinity says nothing of a worker's.
        threads = request.threads or (
            device.cores if self.settings.broker and device.has_threads else None
        )
        try:
            return resolve(Target(device, threads))
        except TargetError as error:
            raise RefusalError("threads", error) from None


async def _context(request: Request) -> Context:
    return request.app.state.context  # type: ignore[no-any-return]


Shared = Annotated[Context, Depends(_context)]


def _search_terms(
    q: Annotated[
        str,
        Query(
            max_length=_LONGEST_SEARCH,
            description="Words, and fields such as `m=128`: all must match.",
        ),
    ] = "",
) -> Terms:
    words, fields = [], []
    for word in storable(q).split()[:_MOST_TERMS]:
        field, _, text = word.partition("=")
        if field in ("name", "device") and text:
            word = text
        elif field.isidentifier() and text:
            with suppress(ValueError):
                fields.append((field, parse_value(text)))
                continue
        words.append(word.removesuffix("="))
    return Terms(words, fields)


SearchTerms = Annotated[Terms, Depends(_search_terms)]


def read_workload(description: dict[str, Any], field: str) -> Workload:
    name = description.get("name")
    if isinstance(name, str) and (len(name) > MAX_LABEL or name != storable(name)):
        raise RefusalError(f"{field}.name", f"must be text of at most {MAX_LABEL} characters")
    try:
        return Workload.from_dict(description)
    except WorkloadError as error:
        raise RefusalError(f"{field}.{error.field}", error.problem) from None


def read_workloads(request: wire.TargetedRequest) -> list[Workload]:
    workloads = [read_workload(item, f"workloads[{i}]") for i, item in enumerate(request.workloads)]
    if sum(len(workload.sizes) or 1 for workload in workloads) > wire.MAX_WORKLOADS:
        raise RefusalError("workloads", f"with their sizes, they are over {wire.MAX_WORKLOADS}")
    return workloads


def split_page(numbered: Sequence[tuple[int, Item]], limit: int) -> tuple[list[Item], int | None]:
    """A page and its `next`, from one row more than it holds."""
    cursor = numbered[limit - 1][0] if len(numbered) > limit else None
    return [item for _, item in numbered[:limit]], cursor
