"""Lock files: a build's schedules, so that it can be repeated with no log."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from tuner.compiler.lookup import former_schedule
from tuner.core.device import Device
from tuner.core.errors import ConfigError, InputError, NoScheduleError, TargetError, WorkloadError
from tuner.core.target import ResolvedTarget, Target, TargetLike
from tuner.formats import DeviceModel, Knobs, Threads
from tuner.ops.workload import identity_of
from tuner.runtime.devices import resolve
from tuner.schedule import Schedule, key_for, schedule_key
from tuner.templates.catalog import Catalog
from tuner.text_files import writing

_FORMAT, _VERSION = "tuner-lock", 1


class _Header(BaseModel):
    format: Literal["tuner-lock"]
    version: int


class _Entry(BaseModel):
    workload: dict[str, Any]
    config: Knobs
    template_version: int
    source: Literal["exact", "transferred", "default", "forced"]
    latency: float | None = None
    trial: str | None = None


class _File(_Header):
    device: DeviceModel
    threads: Threads
    sizes: list[int] = []
    shapes: dict[str, list[int]] = {}
    schedules: list[_Entry]


class Lock:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        try:
            content = json.loads(Path(path).read_bytes())
            if (version := _Header.model_validate(content).version) > _VERSION:
                raise InputError(f"{path} is from a newer tuner (version {version}); upgrade tuner")
            file = _File.model_validate(content)
        except OSError as error:
            raise InputError(f"cannot read the lock file {path}: {error.strerror}") from None
        except ValidationError as failure:
            first = failure.errors()[0]
            place = ".".join(map(str, first["loc"])) or "it"
            raise InputError(f"{path} is not a lock file: {place}: {first['msg']}") from None
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a lock file: {error}") from None
        self.device: Device = file.device.to_device()
        self.threads, self.sizes, self.shapes = file.threads, file.sizes, file.shapes
        self._entries: dict[str, _Entry] = {}
        for number, entry in enumerate(file.schedules):
            try:
                key = schedule_key(identity_of(entry.workload), self.device.name, file.threads)
            except WorkloadError as error:
                raise InputError(f"{path}: schedules.{number}.workload: {error}") from None
            if self._entries.setdefault(key, entry).config != entry.config:
                problem = "pins another config for a workload that an earlier entry has"
                raise InputError(f"{path}: schedules.{number}: {problem}")

    def target(self, asked: TargetLike) -> ResolvedTarget:
        """Return the target to build for. What the caller leaves open comes from the file.

        A bare `cpu` or `cuda` leaves open which device of that kind is meant.
        """
        if isinstance(asked, ResolvedTarget):
            return asked
        asked = asked if isinstance(asked, Target) else Target(asked)
        if asked.threads is None and self.device.has_threads:
            with suppress(TargetError):  # a GPU takes no threads, and `schedule` will refuse it
                return self.target(replace(asked, threads=self.threads))
        if asked.device == self.device.kind and not asked.isa:
            # This machine's own record may know features that the file's left out.
            with suppress(TargetError):
                if (own := resolve(asked)).device.name == self.device.name:
                    return own
            return resolve(replace(asked, device=self.device))
        is_named = asked.device == self.device.name
        return resolve(replace(asked, device=self.device) if is_named else asked)

    def schedule(self, catalog: Catalog, strict: bool = False) -> Schedule:
        """One that it lacks gets the default, which needs no log either."""
        target = catalog.target
        if (target.device.name, target.threads) != (self.device.name, self.threads):
            pinned = f"{self.device.name} with threads={self.threads}"
            raise NoScheduleError(f"{self._path} is for {pinned}, and not for {target}")
        fields: dict[str, Any] = {"workload": catalog.workload, "target": target}
        if not (entry := self._entries.get(key_for(catalog.workload, target))):
            reason = f"{self._path} does not have it"
            default = Schedule(**fields, config=catalog.default, source="default", reason=reason)
            return (former_schedule(catalog) if strict else None) or default
        try:
            config = catalog.carry_over({"template": None, **entry.config})
        except ConfigError as error:
            problem = f"{self._path} has a config for {catalog.workload} that does not apply"
            raise NoScheduleError(f"{problem}: {error}") from None
        is_exact = catalog.is_exact(entry.config, entry.template_version)
        reason = f"pinned by {self._path}, for version {entry.template_version} of its template"
        if not is_exact and catalog.needs_trial(config):
            return Schedule(**fields, config=catalog.default, source="default", reason=reason)
        fields |= {"config": config, "trial": entry.trial}
        if not is_exact:
            return Schedule(**fields, source="transferred", reason=reason)
        reason = f"pinned by {self._path}"
        if entry.source != "exact":
            reason += ", untuned"
        return Schedule(**fields, source=entry.source, reason=reason, latency=entry.latency)


def write_lock(
    path: str | os.PathLike[str],
    target: ResolvedTarget,
    schedules: Iterable[Schedule],
    **more: Any,
) -> None:
    """Write a lock file. `more` has a model's typical `sizes` and `shapes`."""
    text = lock_text(target, schedules, **more)
    with writing(path) as file:
        file.write(text)


def lock_text(target: ResolvedTarget, schedules: Iterable[Schedule], **more: Any) -> str:
    """Return a lock file's content. Its order is fixed, so it changes only with a schedule."""
    entries: Sequence[dict[str, Any]] = [
        {
            "workload": schedule.workload.identity(),
            "config": schedule.config,
            "template_version": Catalog(schedule.workload, target).version(schedule.config),
            "source": schedule.source,
            "latency": schedule.latency,
            "trial": schedule.trial,
        }
        for _, schedule in sorted({s.workload.key: s for s in schedules}.items())
    ]
    header = {"format": _FORMAT, "version": _VERSION, "device": target.device.to_dict()}
    text = json.dumps(header | {"threads": target.threads, **more, "schedules": entries}, indent=1)
    return f"{text}\n"
