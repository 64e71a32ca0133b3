"""Explains a miss by the nearest record that the log does have."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tuner.core.errors import WorkloadError
from tuner.core.schedule import Record
from tuner.core.target import ResolvedTarget
from tuner.core.workload import Workload, spell_value


class Neighbours:
    """An index of one op's records, so that a miss costs little however many there are."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._described = [_describe(r.workload, r.device, r.threads) for r in records]
        holders = defaultdict(list)
        for number, description in enumerate(self._described):
            for field, value in description.items():
                holders[field, json.dumps(value)].append(number)
        self._holders = {pair: np.array(numbers) for pair, numbers in holders.items()}
        self._lengths = np.array([len(description) for description in self._described])

    def __len__(self) -> int:
        return len(self._described)

    def explain_miss(self, workload: Workload, target: ResolvedTarget) -> str:
        wanted = _describe(workload.identity(), target.device.name, target.threads)
        unshared = self._lengths.copy()
        for field, value in wanted.items():
            unshared[self._holders.get((field, json.dumps(value)), [])] -= 2
        found, wanted = _with_defaults(self._described[unshared.argmin()]), _with_defaults(wanted)
        differences = (
            f"{field} ({spell_value(found.get(field))}, not {spell_value(wanted.get(field))})"
            for field in found | wanted
            if found.get(field) != wanted.get(field)
        )
        return f"not tuned; the nearest record differs in {', '.join(differences)}"


def _describe(workload: Mapping[str, Any], device: str, threads: int) -> dict[str, Any]:
    return {**workload, "device": device, "threads": threads}


def _with_defaults(description: dict[str, Any]) -> dict[str, Any]:
    fields = {
        name: value for name, value in description.items() if name not in ("device", "threads")
    }
    with suppress(WorkloadError):  # a record from a newer tuner may have fields unknown here
        return Workload.from_dict(fields).fields.model_dump(mode="json") | description
    return description
