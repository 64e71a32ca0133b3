"""Explains a miss by the nearest record that the log does have."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tuner.core.errors import WorkloadError
from tuner.core.store import Store
from tuner.core.target import ResolvedTarget
from tuner.core.workload import Workload, spell_value


def explain_miss(workload: Workload, target: ResolvedTarget, log: Store) -> str:
    records = log.records(workload.op)
    if not records:
        return f"{log.location} has no schedule for any {workload.op}"
    wanted = {**workload.identity(), "device": target.device.name, "threads": target.threads}

    def described(record: Any) -> dict[str, Any]:
        return {**record.workload, "device": record.device, "threads": record.threads}

    nearest = min(map(described, records), key=lambda found: len(_differing(found, wanted)))
    found, wanted = _with_defaults(nearest), _with_defaults(wanted)
    differences = (
        f"{field} ({spell_value(found.get(field))}, not {spell_value(wanted.get(field))})"
        for field in _differing(found, wanted)
    )
    return f"not tuned; the nearest record differs in {', '.join(differences)}"


def _differing(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    return [field for field in {**a, **b} if a.get(field) != b.get(field)]


def _with_defaults(description: dict[str, Any]) -> dict[str, Any]:
    fields = {
        name: value for name, value in description.items() if name not in ("device", "threads")
    }
    with suppress(WorkloadError):  # a record from a newer tuner may have fields unknown here
        return Workload.from_dict(fields).fields.model_dump(mode="json") | description
    return description
