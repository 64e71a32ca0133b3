"""How long a candidate may take before it counts as hung."""

from tuner.templates.catalog import Catalog
from tuner.user_code.template import user_template

_SLOWEST_FLOPS = 2e8  # a candidate or reference that is slower still has hung
_COMPILER_SECONDS = 60
_UNKNOWN_SECONDS = 30  # for a user's kernel, until one of its configs has run
_LEAST_SECONDS, _LEAST_JIT_SECONDS, _SLOWEST_RATIO = 2, 10, 20


class Limits:
    """Gives the time limits for building and running a candidate.

    `timeout` is the user's own limit. Without one, the limit grows with the work.

    The work of a user's kernel is unknown, so there it grows with what sound configs have taken.
    """

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._longest: dict[Catalog, float] = {}

    def building(self, catalog: Catalog) -> float:
        if user_template(catalog):
            return max(_COMPILER_SECONDS, self.running(catalog))
        return self.running(catalog)

    def running(self, catalog: Catalog) -> float:
        if not (template := user_template(catalog)):
            return self._timeout or expected_limit(catalog)
        if chosen := self._timeout or template.declaration.timeout:
            return chosen
        if catalog not in self._longest:
            return _UNKNOWN_SECONDS
        least = _LEAST_SECONDS if template.declaration.code.is_compiled else _LEAST_JIT_SECONDS
        return least + _SLOWEST_RATIO * self._longest[catalog]

    def note_check(self, catalog: Catalog, seconds: float) -> None:
        """Take in how long a sound config took to load and verify."""
        if user_template(catalog):
            self._longest[catalog] = max(seconds, self._longest.get(catalog, 0.0))


def expected_limit(catalog: Catalog) -> float:
    """Return the seconds that a candidate of a template may take by default."""
    return 10 + catalog.workload.fields.flops() / _SLOWEST_FLOPS
