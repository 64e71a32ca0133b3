"""A user's own kernel, with `tune`, `best` and a call."""

import os
import threading
import warnings
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from cachetools import LRUCache

from tuner.codegen.artifact import Binary
from tuner.compiler.lookup import look_up
from tuner.compiler.user_kernels.header import write_header
from tuner.core.errors import CompileError, InputError, TargetError, TunerWarning
from tuner.core.forks import delaying_forks
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget, TargetLike
from tuner.log_protocol import LogProtocol
from tuner.logs import LogLike, open_log
from tuner.ops.user_kernel import PREFIX
from tuner.ops.workload import Workload
from tuner.runtime.devices import resolve
from tuner.schedule import Schedule
from tuner.templates.catalog import Catalog
from tuner.user_code.arrays import array_type, arrays_in, gpu_holding, stand_in
from tuner.user_code.code import Call, Loaded, Named
from tuner.user_code.declaration import Declaration, Function, Selection
from tuner.user_code.keys import key_fields, likeness
from tuner.user_code.template import template_of, users_config

if TYPE_CHECKING:
    from tuner.search.result import Result

_REMEMBERED_CALLS = 4096
_WHERE = ("target", "db")
_BEST_OPTIONS = (*_WHERE, "strict", "header")
_SEARCH_OPTIONS = ("trials", "time_limit", "seed", "strategy", "timeout", "cold_cache", "remeasure")
_TUNE_OPTIONS = (*_WHERE, *_SEARCH_OPTIONS, "progress")


class _Built(NamedTuple):
    config: Config
    binary: Binary
    target: ResolvedTarget


class UserKernel:
    """What `from_source` and `autotune` give.

    Each method takes the kernel's own arguments, and then options as keywords. Where a parameter
    of the kernel has an option's name, the keyword is the kernel's.

    Without `target=` and `db=`, they are those of the declaration, or else of the latest `tune`.
    The latest `best` counts for the log too.
    """

    def __init__(
        self,
        declaration: Declaration,
        key: Selection | Function | None,
        target: TargetLike | None,
        db: LogLike,
        tune_on_miss: float | None,
    ) -> None:
        self.__name__ = declaration.name
        self._declaration, self._key, self._tune_on_miss = declaration, key, tune_on_miss
        self._declared: dict[str, Any] = {"target": target, "db": db}
        self._latest: dict[str, Any] = {}
        # C takes no keywords, whatever its parameters are called.
        self._own_keywords = () if declaration.code.is_compiled else declaration.code.parameters()
        self._forget()

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}, with the knobs {', '.join(self._declaration.knobs)}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        method = partial(self, instance)
        vars(method).update(tune=partial(self.tune, instance), best=partial(self.best, instance))
        return method

    def __getstate__(self) -> dict[str, Any]:
        """What is loaded stays behind."""
        return {k: v for k, v in vars(self).items() if k not in ("_lock", "_loaded", "_built")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def tune(self, /, *args: Any, **kwargs: Any) -> "Result":
        """Search for the fastest config on these arguments, which stay as they are.

        The options are those of `tuner.tune`: `target`, `db`, `trials`, `time_limit`, `seed`,
        `strategy`, `timeout`, `cold_cache`, `remeasure` and `progress`.
        """
        from tuner.compiler.user_kernels.tuning import tune_call  # a call never pays for the search

        call, options = self._split(args, kwargs, _TUNE_OPTIONS)
        named, (target, db) = self._declaration.code.name_arguments(call), self._where(options)
        with open_log(db) as log:
            catalog = self._catalog(named, target, log)
            self._latest = {"target": target, "db": db}
            try:
                return tune_call(catalog, call, named, log, **options)
            finally:
                self._forget()

    def best(self, /, *args: Any, **kwargs: Any) -> Schedule:
        """Return the log's schedule for these arguments, else the nearest that is valid for them,
        else the first config. It never measures, and needs no compiler.

        The options are `target`, `db`, `strict`, and `header`: a file to write the macros to.
        """
        call, options = self._split(args, kwargs, _BEST_OPTIONS)
        named, (target, db) = self._declaration.code.name_arguments(call), self._where(options)
        with delaying_forks(), open_log(db) as log:
            catalog = self._catalog(named, target, log)
            (schedule,) = look_up([catalog], log, options.get("strict", False))
        self._latest["db"] = db
        self._forget()
        if (header := options.get("header")) is not None:
            write_header(os.fspath(header), catalog, schedule)
        return replace(schedule, config=users_config(schedule.config))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the config that `best` gives, which is remembered for arguments like these.

        A knob that is given as a keyword overrules it. The options are `target` and `db`.
        """
        call, options = self._split(args, kwargs, (*_WHERE, *self._declaration.knobs))
        like: Hashable = likeness(args), likeness(call.kwargs), tuple(options.items())
        if callable(self._key):  # it may read the arrays' values
            like = like, repr(self._key_fields(self._declaration.code.name_arguments(call)))
        with self._lock:
            if (loaded := self._loaded.get(like)) is None:
                loaded = self._loaded[like] = self._load(call, options)
        return loaded.run(call)

    def _split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], names: tuple[str, ...]
    ) -> tuple[Call, dict[str, Any]]:
        """Return the kernel's arguments, and the options."""
        options = {}
        for name in list(kwargs):
            is_knob = name in self._declaration.knobs
            if name in names and (is_knob or name not in self._own_keywords):
                options[name] = kwargs.pop(name)
            elif is_knob:
                raise InputError(f"{name} is a knob, so only a call can be given it")
        return Call(args, kwargs), options

    def _where(self, options: dict[str, Any]) -> tuple[TargetLike | None, LogLike]:
        """Take the target and the log out of the options."""
        target, db = (options.pop(name, None) or self._declared[name] for name in _WHERE)
        return target or self._latest.get("target"), db or self._latest.get("db")

    def _key_fields(self, named: Named) -> Named:
        return key_fields(named, self._key, self._declaration.samples)

    def _catalog(self, named: Named, target: TargetLike | None, log: LogProtocol) -> Catalog:
        resolved = self._resolve(named, target, log)
        template = template_of(
            self._declaration, resolved.device.kind, arguments=stand_in(dict(named))
        )
        source = self._declaration.digest()
        workload = Workload(PREFIX + self.__name__, source=source, **self._key_fields(named))
        return Catalog(workload, resolved, [template])

    def _resolve(self, named: Named, target: TargetLike | None, log: LogProtocol) -> ResolvedTarget:
        """Resolve a call's target. With none given, it is where the arrays are."""
        kind = self._declaration.code.kind
        if on_gpu := [array for _, array, like in arrays_in(named) if like.is_on_gpu]:
            kind, target = "cuda", target or f"cuda:{gpu_holding(on_gpu[0])}"
        resolved = resolve(target or kind or "cpu", log)
        if kind and resolved.device.kind != kind:
            raise TargetError(
                f"{self.__name__} runs on a {kind} target here, and not on {resolved}"
            )
        return resolved

    def _load(self, call: Call, options: dict[str, Any]) -> Loaded:
        """Calls that differ only in numbers outside the key share a build, while it is valid."""
        declaration, named = self._declaration, self._declaration.code.name_arguments(call)
        types = tuple(likeness(v) if array_type(v) else type(v) for v in named.values())
        like: Any = types, repr(self._key_fields(named)), tuple(options.items())
        built = self._built.get(like)
        if not built or declaration.violation(built.config, stand_in(dict(named)), built.target):
            built = self._built[like] = self._build(call, named, dict(options))
        return declaration.code.load(built.binary, built.config, call, built.target)

    def _build(self, call: Call, named: Named, options: dict[str, Any]) -> _Built:
        code, (target, db) = self._declaration.code, self._where(options)
        with open_log(db) as log:
            catalog = self._catalog(named, target, log)
            code.compiler_version(catalog.target)
            schedule = self._schedule(catalog, call, named, log)

        def build(chosen: Config) -> _Built:
            config = users_config(catalog.check({**chosen, **options}))
            with delaying_forks():
                return _Built(config, code.build(config, call, catalog.target), catalog.target)

        try:
            return build(schedule.config)
        except CompileError as error:
            if schedule.source != "transferred" or options:
                raise
            built = build(catalog.default)
            problem = f"the nearest tuned config of {self.__name__} does not compile: {error}"
            warnings.warn(f"{problem}; using the first", TunerWarning, stacklevel=4)
            return built

    def _schedule(self, catalog: Catalog, call: Call, named: Named, log: LogProtocol) -> Schedule:
        (schedule,) = look_up([catalog], log, strict=False)
        if self._tune_on_miss and schedule.source != "exact":
            from tuner.compiler.user_kernels.tuning import tune_call

            tune_call(catalog, call, named, log, time_limit=self._tune_on_miss)
            (schedule,) = look_up([catalog], log, strict=False)
        return schedule

    def _forget(self) -> None:
        """Have later calls ask the log, and read the source, again."""
        self._lock = threading.RLock()
        self._loaded: LRUCache[Hashable, Loaded] = LRUCache(_REMEMBERED_CALLS)
        self._built: LRUCache[Hashable, _Built] = LRUCache(_REMEMBERED_CALLS)
