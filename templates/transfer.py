"""Carries a config that was tuned for one workload or target over to another."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tuner.core.device import Device
from tuner.core.errors import ConfigError, InputError
from tuner.core.space import Config, closest, is_amount
from tuner.ops.workload import Workload
from tuner.schedule import Record
from tuner.templates.catalog import Catalog

_ALIKE = 2  # two defaults within this ratio call for the same value
_CLEAR_GAIN = 1.08  # of a record over its default; a smaller one often does not carry over
_NEAR = 1.0  # on the scale of `Op.traits`: one size doubled, or the threads

# A catalog keeps its space and its defaults, which cost more than a look-up's query.
cached_catalog = lru_cache(maxsize=1024)(Catalog)


def transfer(catalog: Catalog, nearest: Iterable[Record]) -> tuple[Config, Record] | None:
    """A valid config from the nearest record that has one to give, and that record."""
    for record in nearest:
        if config := _carried(record, catalog):
            return config, record
    return None


def transfer_if_faster(catalog: Catalog, nearest: Iterable[Record]) -> tuple[Config, Record] | None:
    """As `transfer`, but only a config that is likely to beat the default without being measured.

    That is one from a very near workload on the same device, whose own tuning gained clearly.
    Where the default is merely the first valid config, any tuned one is likely to.
    """
    found = transfer(catalog, (record for record in nearest if _is_promising(record, catalog)))
    return None if found and catalog.needs_trial(found[0]) else found


def distance(a: Workload, b: Workload) -> float:
    """How unlike two workloads of one op are, by their `traits`."""
    own, other = a.fields.traits(), b.fields.traits()
    return sum(abs(own.get(name, 0.0) - other.get(name, 0.0)) for name in own | other)


def catalog_of(record: Record, like: Catalog, device: Device | None = None) -> Catalog | None:
    """A record's own catalog, on the device of `like` unless its own is given."""
    with suppress(InputError):  # a record from a newer tuner may have fields unknown here
        target = replace(like.target, device=device or like.target.device, threads=record.threads)
        workload = Workload.from_dict(record.workload)
        if like.offered:
            return Catalog(workload, target, like.offered)
        return cached_catalog(workload, target)
    return None


def _is_promising(record: Record, catalog: Catalog) -> bool:
    if not catalog.has_good_default:
        return True
    has_gained = (record.default_latency or 0.0) >= _CLEAR_GAIN * record.latency
    if not has_gained or record.device != catalog.target.device.name:
        return False
    if (origin := catalog_of(record, catalog)) is None:
        return False
    threads = abs(math.log2(record.threads / catalog.target.threads))
    return round(distance(catalog.workload, origin.workload) + threads, 6) <= _NEAR


def _carried(record: Record, catalog: Catalog) -> Config | None:
    if catalog.workload.is_users_kernel:
        return _whole(record, catalog)
    origin = catalog_of(record, catalog)
    return _adapt(record, origin, catalog) if origin else None


def _whole(record: Record, catalog: Catalog) -> Config | None:
    """A record's own config, if it is valid here. Knobs may have come and gone, but not all."""
    knobs = catalog.knobs.get(record.config["template"], {})
    if knobs.keys() & record.config.keys():
        with suppress(ConfigError):
            return catalog.carry_over(record.config)
    return None


def _adapt(record: Record, origin: Catalog, catalog: Catalog) -> Config | None:
    """The default, with what tuning changed in the origin's default.

    The defaults already answer for the shapes. Where they differ widely, or come from different
    templates, the two workloads are too unlike for one's tuning to hold for the other.
    """
    name = record.config["template"]
    is_shared = name in origin.templates and name in catalog.templates
    if not is_shared or origin.default.template != catalog.default.template:
        return None
    before, config = origin.default_of(name), catalog.default_of(name)
    changes = {
        knob: closest(values, record.config[knob])
        for knob, values in catalog.space.parts[name].knobs.items()
        if knob in before  # which knobs there are may depend on the shape
        and record.config.get(knob, before[knob]) != before[knob]
        and _are_alike(before[knob], config[knob])
    }
    if catalog.space.is_valid(whole := Config(config, **changes)):
        return whole
    for knob, value in changes.items():
        if catalog.space.is_valid(changed := Config(config, **{knob: value})):
            config = changed
    return config


def _are_alike(a: Any, b: Any) -> bool:
    return bool(a == b or (is_amount(a) and is_amount(b) and max(a, b) <= _ALIKE * min(a, b)))
