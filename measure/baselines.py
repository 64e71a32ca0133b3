"""Which config of a user's kernel stands for its reference, where the user gives none."""

from collections.abc import Hashable

from tuner.core.errors import TuningError
from tuner.core.space import Config, config_key
from tuner.measure.builders import Build
from tuner.measure.process import CandidateError
from tuner.templates.catalog import Catalog
from tuner.user_code.template import user_template


class Baselines:
    """Chooses the config that stands in for a missing reference: the first that runs soundly.

    Only a user's kernel can have one.
    """

    def __init__(self, catalog: Catalog) -> None:
        template = user_template(catalog)
        self.adopted: Build | None = None
        self._workload = catalog.workload
        self._untried = template.baselines() if template else []
        self._failures: dict[Hashable, CandidateError] = {}

    def next(self) -> Config | None:
        return self._untried[0] if self._untried else None

    def reject(self, error: CandidateError) -> None:
        """Note that the next one has failed. Once one is adopted, no other may take its place."""
        if self.adopted:
            problem = f"the config that others are checked against has now failed: {error}"
            raise TuningError(f"cannot check {self._workload}, as {problem}")
        self._failures[config_key(self._untried.pop(0))] = error

    def failure_of(self, config: Config) -> CandidateError | None:
        """Return the error that a config gets from the search for a baseline, if any.

        If all have failed, no config can be checked, and the first one's cause is theirs too.
        """
        if error := self._failures.get(config_key(config)):
            return error
        if self._failures and not self._untried:
            first = next(iter(self._failures.values()))
            return CandidateError(first.status, f"no config can stand for a reference: {first}")
        return None
