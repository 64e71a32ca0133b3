"""The tuning loop for one workload: one or more stretches of search, then a final round."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tuner.core.errors import TuningError
from tuner.core.space import Config, config_key
from tuner.core.trial import Phase, Trial
from tuner.log_protocol import LogProtocol
from tuner.measure.measurer import Measuring
from tuner.measure.watchdog import OutOfTimeError
from tuner.schedule import key_for, key_of
from tuner.search import memory
from tuner.search.budget import Budget
from tuner.search.history import Report
from tuner.search.proposer import Proposer
from tuner.search.result import NO_FINAL, NO_TRIAL, Result, State
from tuner.search.search import Search
from tuner.search.shared_model import SharedModel
from tuner.templates.catalog import Catalog

_FINALISTS = range(3, 11)  # beside the favourites: one for every 25 trials
_FINAL_SHARE, _FINAL_SECONDS = 0.05, (0.15, 1.5)  # of the search's time, within these bounds
_FINALIST_SECONDS = 0.008  # to load and verify a kernel that is built, beside its calls
_CALLS_TO_VERIFY, _CALLS_TO_COMPARE = 3, 6  # of each finalist, at least
_CUTOFF = 1.3  # times the best, past which a candidate gets no more samples
_MAX_INITIAL_FAILURES = 8  # failures with no success
_MAX_DUPLICATES = 200  # in a row, after which the space is taken to have no other code
_RECALL_SHARE = 0.5  # of a first stretch, at most, to see which of a plug-in's trials still hold


@dataclass(frozen=True)
class Options:
    strategy: str = "xgboost"
    seed: int = 0
    remeasure: bool = False


class TuningLoop:
    """Tunes one workload.

    If the log has trials of the measurer's job, the loop continues from them.

    `report` is called often, and may raise to stop the loop. The loops of a run share a `model`.
    """

    def __init__(
        self,
        catalog: Catalog,
        measuring: Measuring,
        log: LogProtocol,
        report: Callable[[Result], None],
        options: Options,
        uses: int = 1,
        model: SharedModel | None = None,
    ) -> None:
        self.catalog = catalog
        self.result = Result(catalog.workload, catalog.target, uses)
        self.is_exhausted = catalog.workload.is_empty
        self.trial_seconds = 0.0
        self.final_share, self.final_bounds = _FINAL_SHARE, _FINAL_SECONDS
        self._model = model or SharedModel()
        self._search = Search(catalog.space, options.strategy, options.seed, inspect=self._inspect)
        self._proposer = Proposer(self._search, catalog.has_good_default)
        self._measuring = measuring
        self._log = log
        self._report = report
        self._remeasure = options.remeasure
        self._counted: set[str] = set()
        self._favourites: list[Config] = []
        self._first_failure: Trial | None = None
        self._timed = self._duplicates_in_a_row = 0
        self._first_seconds = 0.0  # of the first trial of the latest stretch
        self._keeps_builds = True

    @property
    def closing_seconds(self) -> float:
        """What the final round will take."""
        count, latency = self._finalists + 1, self.result.latency or 0.0
        loading = _FINALIST_SECONDS + _CALLS_TO_VERIFY * latency
        comparing = max(self._final_seconds, count * _CALLS_TO_COMPARE * latency)
        return comparing + count * (loading if self._keeps_builds else self.trial_seconds)

    @property
    def setup_seconds(self) -> float:
        """What comes before a stretch's first trial: the reference, unless that was kept."""
        return max(self._first_seconds - self.trial_seconds, 0.0)

    @property
    def built_ahead(self) -> int:
        """How many configs are being built for its next stretch."""
        return len(self._proposer.ready) if self._keeps_builds else 0

    @property
    def has_only_default(self) -> bool:
        """Whether no other config was ever measured, though there are some."""
        tried = [config for config, _ in self._search.history.results]
        return tried == [self.catalog.default] and self.catalog.space.size > 1

    def run(
        self, budget: Budget, closes: bool = True, gives_up: Callable[[], bool] = lambda: False
    ) -> None:
        """One stretch; then the final round, if it `closes` or `gives_up`. Out of time, it ends."""
        self._started = time.monotonic() - self.result.seconds
        try:
            has_ended = self.catalog.workload.is_empty or self._stretch(budget, closes, gives_up)
        except OutOfTimeError:
            has_ended = True
            self.result.note = NO_FINAL if self.result.best else NO_TRIAL
        finally:
            self.result.seconds = time.monotonic() - self._started
        self._enter("done" if has_ended else "paused")

    def conclude(self, note: str) -> None:
        self.result.note = note
        self._report(self.result)

    def _stretch(self, budget: Budget, closes: bool, gives_up: Callable[[], bool]) -> bool:
        """Search until the budget is spent. Return whether the final round was held too."""
        with self._measuring(self.catalog) as self._measurer:
            self._keeps_builds = self._measurer.lookahead > 0
            if not self._favourites:
                self._begin(budget)
            self._enter("searching")
            self._explore(budget, closes, gives_up)
            if not closes and not gives_up():
                while self._measurer.pending:
                    self._collect()
                return False
            self._enter("comparing")
            self._settle()
            return True

    def _begin(self, budget: Budget) -> None:
        catalog, key = self.catalog, key_for(self.catalog.workload, self.catalog.target)
        (answer,) = self._log.find([catalog.workload], catalog.target)
        self._favourites = _distinct(memory.favourites(catalog, answer))
        if answer.record:
            self.result.default_latency = answer.record.default_latency
        self._search.join(self._model, key, memory.defaults(catalog), memory.traits(catalog))
        memory.add_related(self._model, self._log, catalog, answer)
        hints = self._recall(key, _RECALL_SHARE * budget.seconds_left)
        self._proposer.begin_with([*self._favourites, *memory.starts(catalog, answer)], hints)

    def _recall(self, key: str, seconds: float) -> list[Trial]:
        """Tell the search what the log knows. Returns the trials whose times are only hints:
        those of code that has changed since, or with `remeasure` all of other jobs."""
        catalog, measurer, hints = self.catalog, self._measurer, {}
        logged = self._log.trials(key)
        is_current = memory.code_checker(catalog, measurer, logged, seconds)
        for trial in memory.comparable(logged, catalog, measurer.cold_cache):
            if trial.job == measurer.job or (not self._remeasure and is_current(trial)):
                self._proposer.tell(trial)
            else:
                hints[config_key(trial.config)] = trial
        self._count_own(logged)
        return list(hints.values())

    def _count_own(self, logged: Sequence[Trial]) -> None:
        for trial in logged:
            if trial.job == self._measurer.job and trial.phase != Phase.FINAL:
                self._count(trial)

    def _explore(self, budget: Budget, closes: bool, gives_up: Callable[[], bool]) -> None:
        result, began, is_first = self.result, time.monotonic(), True
        while not (self.is_exhausted or gives_up() or self._is_spent(budget, closes)):
            thought = result.thinking_seconds
            self._submit(budget, closes)
            if is_first:
                began += result.thinking_seconds - thought
            if not self._measurer.pending:
                self.is_exhausted = True
                if not result.trials:
                    failed = sum(seconds is None for _, seconds in self._search.history.results)
                    result.note = f"earlier runs have tried every config; {failed} failed"
                return
            if trial := self._collect():
                if trial.latency and trial.phase != Phase.DUPLICATE:
                    self._note_pace(time.monotonic() - began, is_first)
                began, is_first = time.monotonic(), False
            if (
                result.failures.total() == result.trials >= _MAX_INITIAL_FAILURES
                and not self._search.best
            ):
                raise self._all_failed(f"the first {result.trials} trials")

    def _note_pace(self, seconds: float, is_first: bool) -> None:
        if is_first:
            self._first_seconds = seconds
        else:
            self._timed += 1
            self.trial_seconds += (seconds - self.trial_seconds) / min(self._timed, 8)

    def _submit(self, budget: Budget, closes: bool) -> None:
        """Give the measurer what it has room for, and tell it what comes after."""
        measurer, proposer, result = self._measurer, self._proposer, self.result
        most = budget.trials_left(result.trials + measurer.pending)
        if (room := int(min(measurer.room, most))) <= 0:
            return
        # Nothing is built ahead that there will be no time to measure.
        spare = budget.seconds_left - (self.closing_seconds if closes else 0)
        has_time = spare > (self._lookahead * self.trial_seconds if closes else 0)
        wanted = int(min(room + self._lookahead, most)) if has_time else room
        proposer.fill(wanted, most, result.latency, self.trial_seconds)
        result.thinking_seconds = proposer.seconds
        measurer.submit(self.catalog, proposer.take(room))
        measurer.build_ahead(self.catalog, proposer.ready if spare > 0 else [])

    @property
    def _lookahead(self) -> int:
        """How many configs to choose and build before they are measured.

        A config that is chosen early learns nothing from the trials before it. That costs most
        where there is no good default to start from, so there it only keeps the cores busy.
        """
        if self.catalog.has_good_default:
            return self._measurer.lookahead
        return min(self._measurer.lookahead, self.catalog.target.device.cores + 1)

    def _collect(self) -> Trial | None:
        """The next trial, if a new one ends soon."""
        trial = self._measurer.collect(self.result.latency and self.result.latency * _CUTOFF)
        if trial and trial.id in self._counted:
            trial = None
        if trial:
            if not self._measurer.logs_trials:
                self._log.add_trial(trial)
            self._proposer.tell(trial)
            self._count(trial)
        self._enter("searching")
        return trial

    def _count(self, trial: Trial) -> None:
        if trial.id in self._counted:
            return
        self._counted.add(trial.id)
        if trial.phase == Phase.DUPLICATE:
            self._duplicates_in_a_row += 1
            self.is_exhausted |= self._duplicates_in_a_row >= _MAX_DUPLICATES
            return
        self._duplicates_in_a_row = 0
        self.result.count(trial)
        if trial.config == self.catalog.default and trial.latency:
            self.result.default_latency = trial.latency
        if trial.latency is None:
            self._first_failure = self._first_failure or trial

    def _inspect(self, configs: Sequence[Config]) -> Sequence[Report] | None:
        return self._measurer.reports(self.catalog, configs)

    def _is_spent(self, budget: Budget, closes: bool) -> bool:
        """The first trial always runs. After it, time is kept back for what must still be done."""
        kept_back = 0.5 * self.trial_seconds
        kept_back += self.closing_seconds if closes else self._measurer.pending * self.trial_seconds
        trials = self.result.trials
        return budget.trials_left(trials) <= 0 or (trials > 0 and budget.seconds_left <= kept_back)

    @property
    def _finalists(self) -> int:
        return min(max(self.result.trials // 25, _FINALISTS[0]), _FINALISTS[-1])

    @property
    def _final_seconds(self) -> float:
        least, most = self.final_bounds
        return min(max(self.final_share * self.result.seconds, least), most)

    def _settle(self) -> None:
        # A time from another run may be false, so it must not keep this run's best out.
        own = [self.result.config] if self.result.config else []
        fastest = self._proposer.fastest(self._finalists, within=_CUTOFF)
        # The default wins a tie.
        finalists = _distinct([self.catalog.default, *self._favourites, *fastest, *own])
        seconds = self._final_seconds if len(finalists) > 1 else 1e-3
        finals = self._measurer.compare(self.catalog, finalists, seconds)
        self._log.settle(finals, default=finals[0])
        if self._measurer.logs_trials:  # some were still under way when time ran out
            self._count_own(self._log.trials(key_of(finals[0])))
        verified = [trial for trial in finals if trial.latency is not None]
        if not verified:
            self._first_failure = finals[0]
            raise self._all_failed("the default and every finalist")
        self.result.best = min(verified, key=lambda trial: trial.latency or 0.0)
        self.result.default_latency = finals[0].latency

    def _all_failed(self, which: str) -> TuningError:
        assert self._first_failure
        cause = f"{self._first_failure.status.replace('_', ' ')}: {self._first_failure.message}"
        return TuningError(f"{which} of {self.catalog.workload} failed; the first with {cause}")

    def _enter(self, state: State) -> None:
        self.result.state = state
        self.result.seconds = time.monotonic() - self._started
        self._report(self.result)


def _distinct(configs: list[Config]) -> list[Config]:
    return list({config_key(config): config for config in configs}.values())
