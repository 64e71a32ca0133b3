"""What the log already knows that bears on tuning one workload."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from tuner.core.errors import ConfigError
from tuner.core.space import Config, config_key
from tuner.core.trial import Cold, Phase, Status, Trial
from tuner.log_protocol import Answer, LogProtocol
from tuner.measure.measurer import Measurer
from tuner.search.shared_model import Problem, SharedModel
from tuner.templates.catalog import Catalog
from tuner.templates.transfer import catalog_of, transfer, transfer_if_faster

_RELATED = 4  # of the nearest records, whose trials teach the model


def comparable(trials: list[Trial], catalog: Catalog, cold_cache: Cold) -> Iterator[Trial]:
    """A workload's valid trials for today's knobs and this cache mode, with canonical configs."""
    for trial in trials:
        # A finalist has run in time before, so its time-out was the machine's doing.
        is_mishap = trial.phase == Phase.FINAL and trial.status == Status.TIMEOUT
        is_current = trial.template_version == catalog.version(trial.config)
        if is_current and trial.cold_cache == cold_cache and not (is_mishap or trial.invalidated):
            with suppress(ConfigError):
                yield replace(trial, config=catalog.restore(trial.config))


def code_checker(
    catalog: Catalog, measurer: Measurer, trials: Sequence[Trial], seconds: float
) -> Callable[[Trial], bool]:
    """A test of whether one of a workload's `trials` measured the code that it has today.

    A plug-in's code is generated again to see, for so many `seconds`. The rest counts as changed.
    """
    # Where nothing worked, the fault may have been the reference's, the machine's or a time-out's.
    fruitful_jobs = {trial.job for trial in trials if trial.latency}
    codes: dict[Hashable, str | None] = {}
    deadline = math.inf

    def is_current(trial: Trial) -> bool:
        nonlocal deadline
        if trial.job not in fruitful_jobs:
            return False
        if (code := catalog.built_in_code(trial.config)) is not None:
            return trial.code == code
        key = config_key(trial.config)
        if trial.code and key not in codes and time.monotonic() < deadline:
            codes[key] = measurer.fingerprint(catalog, trial.config)
            deadline = min(deadline, time.monotonic() + seconds)  # the first also starts a process
        return trial.code == codes.get(key)

    return is_current


def favourites(catalog: Catalog, answer: Answer) -> list[Config]:
    """What a look-up gives now, and the default. Tuning must end no slower than either."""
    if answer.record:
        with suppress(ConfigError):
            return [catalog.carry_over(answer.record.config), catalog.default]
    served = transfer_if_faster(catalog, answer.nearest)
    if served and not catalog.has_good_default:
        return [served[0], catalog.default]
    return [catalog.default, served[0]] if served else [catalog.default]


def starts(catalog: Catalog, answer: Answer) -> list[Config]:
    """The nearest workload's schedule, which is worth a trial even where it is not served."""
    transferred = transfer(catalog, answer.nearest)
    return [transferred[0]] if transferred else []


def defaults(catalog: Catalog) -> list[Config]:
    """Return the good defaults for the search to build on: each template's, by preference."""
    if not catalog.has_good_default:
        return []
    found = []
    for template in sorted(catalog.templates.values(), key=lambda each: -each.preference()):
        with suppress(ConfigError):  # the search may still find one of its configs that is valid
            found.append(catalog.default_of(template.name))
    return found


def traits(catalog: Catalog) -> dict[str, float]:
    """What tells a workload from others, for the model that they share."""
    own = {**catalog.workload.fields.traits(), "threads": catalog.target.threads}
    return {f"workload {name}": value for name, value in own.items()}


def add_related(model: SharedModel, log: LogProtocol, catalog: Catalog, answer: Answer) -> None:
    """Teach the model the log's trials of the workloads and targets near an untuned one."""
    new = [(n, r) for n, r in enumerate(answer.nearest[:_RELATED]) if r.key not in model.problems]
    devices = {device.name: device for device in log.devices()} if new else {}
    for distance, record in new:
        origin = catalog_of(record, catalog, devices.get(record.device))
        is_related = origin and origin.templates.keys() & catalog.templates.keys()
        if origin and is_related and (trials := log.trials(record.key)):
            usable = comparable(trials, origin, cold_cache=trials[-1].cold_cache)
            results = [(t.config, t.latency) for t in usable if t.phase != Phase.FINAL]
            weight = 1 / (1 + distance)
            problem = Problem(origin.space, results.copy, defaults(origin), traits(origin), weight)
            model.add(record.key, problem)
