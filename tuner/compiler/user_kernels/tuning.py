"""Tunes a user's kernel on the arguments of one call."""

import pickle
import tempfile
import uuid
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tuner.core.errors import CompileError, InputError
from tuner.log_protocol import LogProtocol
from tuner.measure.definitions import dump_for_child
from tuner.measure.local import LocalMeasurer
from tuner.measure.user_oracle import arrays_of
from tuner.search.budget import Budget, check_seconds
from tuner.search.loop import Options
from tuner.search.result import Result
from tuner.search.tune import Progress, tune_workloads
from tuner.templates.catalog import Catalog
from tuner.user_code.code import Call, Named
from tuner.user_code.samples import Samples
from tuner.user_code.template import UserTemplate, template_of, user_template, users_config


def tune_call(
    catalog: Catalog,
    call: Call,
    named: Named,
    log: LogProtocol,
    *,
    trials: int | None = None,
    time_limit: float | None = None,
    seed: int = Options.seed,
    strategy: str = Options.strategy,
    timeout: float | None = None,
    cold_cache: bool = False,
    remeasure: bool = Options.remeasure,
    progress: Progress | None = None,
) -> Result:
    """Tune a user's kernel on one call's arguments. The options are those of `tuner.tune`."""
    budget, template = Budget.starting_now(trials, time_limit), user_template(catalog)
    assert template
    if timeout is not None:
        check_seconds("timeout", timeout)
    if not isinstance(cold_cache, bool):
        raise InputError(f"cold_cache must be True or False, not {cold_cache!r}")
    samples, check = Samples.of(call, named), template.declaration.check
    arrays_of(samples, "outputs", check.outputs)
    arrays_of(samples, "scratch", check.scratch)
    options = Options(strategy, seed, remeasure)
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalMeasurer(uuid.uuid4().hex, timeout, cold_cache) as measurer,
    ):
        measurer.start()
        _try_to_build(template, catalog, call)
        offered = [_with_samples(template, samples, Path(folder))]
        workload, target = catalog.workload, catalog.target
        results = tune_workloads(
            [workload], target, log, budget, measurer, options, progress, offered
        )
    result = results[workload]
    return replace(
        result, best=result.best and replace(result.best, config=users_config(result.best.config))
    )


def _try_to_build(template: UserTemplate, catalog: Catalog, call: Call) -> None:
    """Name a missing compiler or function, or an argument that does not fit, before any trial."""
    code = template.declaration.code
    code.compiler_version(catalog.target)
    with suppress(CompileError):  # the config's own fault, which its trial will log
        code.build(users_config(catalog.default), call, catalog.target)


def _with_samples(template: UserTemplate, samples: Samples, folder: Path) -> type[UserTemplate]:
    """Return the template to measure, whose samples and reference are in files in `folder`.

    The template is pickled with every order to build, so it must hold nothing large.
    """
    declaration = template.declaration
    (folder / "samples").write_bytes(pickle.dumps(samples))
    if reference := declaration.check.reference:
        (folder / "reference").write_bytes(dump_for_child(reference, "the reference"))
        check = replace(declaration.check, reference=partial(_call_stored, folder / "reference"))
        declaration = replace(declaration, check=check)
    return template_of(
        replace(declaration, samples=None),
        template.kind,
        check_digest=template.declaration.check.digest(),
        arguments=template.arguments,
        samples_file=folder / "samples",
    )


def _call_stored(path: Path, /, *args: Any, **kwargs: Any) -> Any:
    return pickle.loads(path.read_bytes())(*args, **kwargs)
