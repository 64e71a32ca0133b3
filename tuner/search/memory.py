"""What the log already knows that bears on tuning one workload."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from tuner.core.errors import ConfigError
from tuner.core.space import Config, Space
from tuner.core.store import Answer, Store
from tuner.core.trial import Cold, Phase, Status, Trial
from tuner.templates.catalog import Catalog
from tuner.templates.transfer import catalog_of, transfer


def comparable(trials: list[Trial], catalog: Catalog, cold_cache: Cold) -> Iterator[Trial]:
    """Those of a workload's trials whose outcome still holds, with their configs canonical."""
    for trial in trials:
        # A finalist has run in time before, so its time-out was the machine's doing.
        is_mishap = trial.phase == Phase.FINAL and trial.status == Status.TIMEOUT
        is_current = trial.template_version == catalog.version(trial.config)
        if is_current and trial.cold_cache == cold_cache and not (is_mishap or trial.invalidated):
            with suppress(ConfigError):
                yield replace(trial, config=catalog.check(trial.config))


def favourites(catalog: Catalog, answer: Answer) -> list[Config]:
    """What a look-up gives now, and the default. Tuning must end no slower than either."""
    if answer.record:
        with suppress(ConfigError):
            return [catalog.carry_over(answer.record.config), catalog.default]
    transferred = transfer(catalog, answer)
    return [catalog.default, transferred[0]] if transferred else [catalog.default]


def related(
    log: Store, catalog: Catalog, answer: Answer
) -> Iterator[tuple[list[tuple[Config, float | None]], Space]]:
    """The results and the space of each workload or target that is near an untuned one."""
    devices = {device.name: device for device in log.devices()} if answer.nearest else {}
    for record in answer.nearest:
        origin = catalog_of(record, catalog, devices.get(record.device))
        if origin and origin.templates.keys() & catalog.templates.keys():
            trials = log.trials(record.key)
            usable = comparable(trials, origin, cold_cache=trials[-1].cold_cache)
            yield [(t.config, t.latency) for t in usable if t.phase != Phase.FINAL], origin.space
