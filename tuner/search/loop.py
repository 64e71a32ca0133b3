"""The tuning loop for one workload: search until the budget ends, then hold a final round."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tuner.core.errors import ConfigError, TuningError
from tuner.core.schedule import key_for
from tuner.core.space import Config, config_key
from tuner.core.store import Store
from tuner.core.trial import Phase, Status, Trial
from tuner.measure.measurer import Measurer
from tuner.search.budget import Budget
from tuner.search.result import Result, State
from tuner.search.search import Search
from tuner.templates.catalog import Catalog

_FINALISTS = 4  # beside the default and the log's best
_FINAL_SECONDS = 0.4
_CUTOFF = 1.5  # times the best, past which a candidate gets no more samples
_HOPELESS = 8  # failures with no success


class TuningLoop:
    """If the log has trials of the measurer's job, the loop continues from them.

    `report` is called often, and may raise to stop the loop.
    """

    def __init__(
        self,
        catalog: Catalog,
        measurer: Measurer,
        log: Store,
        report: Callable[[Result], None],
        strategy: str,
        seed: int,
    ) -> None:
        self.result = Result(catalog.workload, catalog.target)
        self._catalog = catalog
        self._search = Search(
            catalog.space, strategy, seed, inspect=partial(measurer.reports, catalog)
        )
        self._measurer = measurer
        self._log = log
        self._report = report
        self._counted: set[str] = set()
        self._first_failure: Trial | None = None
        self._trial_seconds = 0.0

    def run(self, budget: Budget) -> Result:
        self._started = time.monotonic() - self.result.seconds
        if not self._catalog.workload.is_empty:
            favourites = self._recall()
            self._enter("searching")
            self._explore(budget, [c for c in favourites if c not in self._search.history])
            self._enter("comparing")
            self._settle(favourites)
        self._enter("done")
        return self.result

    def _recall(self) -> list[Config]:
        """Tell the search what the log knows. Returns the log's best, if valid, and the default."""
        catalog = self._catalog
        for trial in self._log.trials(key_for(catalog.workload, catalog.target)):
            # A finalist has run in time before, so its time-out was the machine's doing.
            is_mishap = trial.phase == Phase.FINAL and trial.status == Status.TIMEOUT
            is_comparable = trial.cold_cache == self._measurer.cold_cache and not is_mishap
            if is_comparable and trial.template_version == catalog.version(trial.config):
                with suppress(ConfigError):
                    self._search.tell(catalog.check(trial.config), trial.latency, trial.report)
            is_own = trial.job == self._measurer.job and trial.phase != Phase.FINAL
            if is_own and trial.id not in self._counted:
                self._count(trial)
        favourites = [catalog.default]
        if record := self._log.find([catalog.workload], catalog.target)[0].record:
            with suppress(ConfigError):
                favourites.insert(0, catalog.carry_over(record.config))
        return _distinct(favourites)

    def _explore(self, budget: Budget, first: list[Config]) -> None:
        result, measurer = self.result, self._measurer
        for config in first:
            self._search.history.reserve(config)
        began = time.monotonic()
        while not self._is_spent(budget):
            room = int(min(measurer.room, budget.trials_left(result.trials + measurer.pending)))
            if room > 0:
                batch, first = first[:room] or self._search.ask(room), first[room:]
                measurer.submit(self._catalog, batch)
            if not measurer.pending:
                return
            trial = measurer.collect(result.latency and result.latency * _CUTOFF)
            if trial and trial.id not in self._counted:
                if not measurer.logs_trials:
                    self._log.add_trial(trial)
                self._search.tell(trial.config, trial.latency, trial.report)
                self._count(trial)
                # The first trial also pays for the reference, and a failure for a new process.
                if trial.latency and result.trials > 1:
                    change = time.monotonic() - began - self._trial_seconds
                    self._trial_seconds += change / min(result.trials - 1, 8)
                began = time.monotonic()
            self._enter("searching")
            if result.failures.total() == result.trials >= _HOPELESS and not self._search.best:
                raise self._hopeless(f"the first {result.trials} trials")

    def _count(self, trial: Trial) -> None:
        self._counted.add(trial.id)
        self.result.count(trial)
        if trial.config == self._catalog.default:
            self.result.default_latency = trial.latency
        if trial.latency is None:
            self._first_failure = self._first_failure or trial

    def _is_spent(self, budget: Budget) -> bool:
        """The first trial always runs. After it, time is kept back for the final round."""
        trials = self.result.trials
        final_round = _FINAL_SECONDS + (_FINALISTS + 2) * self._trial_seconds
        return budget.trials_left(trials) <= 0 or (
            trials > 0 and budget.seconds_left <= final_round
        )

    def _settle(self, favourites: list[Config]) -> None:
        default = self._catalog.default
        fastest = [config for config, _ in self._search.history.fastest(_FINALISTS)]
        finalists = _distinct([default, *favourites, *fastest])  # the default wins a tie
        finals = self._measurer.compare(self._catalog, finalists, _FINAL_SECONDS)
        self._log.settle(finals, default=finals[0])
        if self._measurer.logs_trials:
            self._recall()  # to count those that were under way when time ran out
        verified = [trial for trial in finals if trial.latency is not None]
        if not verified:
            self._first_failure = finals[0]
            raise self._hopeless("the default and every finalist")
        self.result.best = min(verified, key=lambda trial: trial.latency or 0.0)
        self.result.default_latency = finals[0].latency

    def _hopeless(self, which: str) -> TuningError:
        assert self._first_failure
        cause = f"{self._first_failure.status.replace('_', ' ')}: {self._first_failure.message}"
        return TuningError(f"{which} of {self._catalog.workload} failed; the first with {cause}")

    def _enter(self, state: State) -> None:
        self.result.state = state
        self.result.seconds = time.monotonic() - self._started
        self._report(self.result)


def _distinct(configs: list[Config]) -> list[Config]:
    return list({config_key(config): config for config in configs}.values())
