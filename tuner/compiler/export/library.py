"""`tuner.export`."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tuner.compiler.export.assembly import Argument, Assembly, Source
from tuner.compiler.export.cpu import cpu_object
from tuner.compiler.export.cuda import cuda_source
from tuner.compiler.export.header import print_header
from tuner.compiler.export.sizes import conditions_of, pin_sizes
from tuner.compiler.graph import Graph
from tuner.compiler.keep_tuned import fuse_chains, tuned_form
from tuner.compiler.lock import write_lock
from tuner.compiler.model_inputs import ModelInputs
from tuner.compiler.optimise import is_model, optimise
from tuner.compiler.passes.fuse_elementwise import fuse_elementwise
from tuner.compiler.report import Entry
from tuner.compiler.scheduler import Scheduler
from tuner.core.dims import Dim, Substitution
from tuner.core.errors import CompileError, InputError, TargetError
from tuner.core.fields import UNKNOWN, dimensions
from tuner.core.forks import delaying_forks
from tuner.core.target import ResolvedTarget, TargetLike
from tuner.core.version import __version__
from tuner.logs import LogLike
from tuner.ops.workload import as_workload
from tuner.templates.catalog import Catalog

_OUR_MARK = rb'"tuner-lock"|enerated by tuner'
_CONSTANTS = ("weight", "bias")
_NO_FIELDS = ("op", "sizes")
_BATCH = "batch"  # what a workload's "?" is called

_Shapes = Mapping[str, Sequence[int]] | None


@dataclass(frozen=True)
class Library:
    target: ResolvedTarget
    files: list[Path]
    report: list[Entry]


@delaying_forks()
def export(
    source: Any,
    folder: str | os.PathLike[str],
    target: TargetLike = "cpu",
    *,
    prefix: str | None = None,
    cc: str | None = None,
    db: LogLike = None,
    strict: bool = False,
    lock: str | os.PathLike[str] | None = None,
    record_misses: bool = False,
    shapes: Mapping[str, Sequence[int]] | None = None,
    sizes: Sequence[int] | None = None,
    dynamic: bool = False,
    weights: str | None = None,
) -> Library:
    """Write a workload or a model as a C library, for any device that the log knows.

    `prefix` starts the names of its files and symbols. `cc` links it: by default `$CC` or `cc`, and
    `"none"` leaves only the object file. `shapes` fixes a model's unknown sizes, and the library
    takes the others at run time. With `dynamic` or `sizes`, the shapes are only typical ones. The
    rest is as for `compile`. Nothing is written unless all of it can be.
    """
    scheduler = Scheduler(target, db, lock, strict, record_misses)
    target = scheduler.target
    if is_model(source):
        sizes, shapes = scheduler.typical(sizes, shapes)
        read = _read_model(source, scheduler, sizes or (), shapes, dynamic or bool(sizes), weights)
    elif weights:
        raise InputError("weights is for a model; a workload has its own `weight_dtype`")
    elif sizes or shapes or dynamic:
        raise InputError('sizes and shapes are for a model; a workload has its own, or a "?"')
    else:
        read = _read_workload(source, scheduler)
    name = read.name
    prefix = (
        re.sub(r"\W|^(?=[\d_])", "x", name.replace("-", "_"), flags=re.ASCII)
        if prefix is None
        else prefix
    )
    if not re.fullmatch(r"[A-Za-z]\w{0,99}", prefix, re.ASCII):
        raise InputError(f"the prefix must be a C name of at most 100 characters, not {prefix!r}")
    assembly = Assembly(read, scheduler)
    try:
        with tempfile.TemporaryDirectory() as draft:
            write = _WRITERS[target.device.kind]
            write(Path(draft), assembly, prefix, target, cc or os.environ.get("CC") or "cc")
            _write_manifest(Path(draft) / f"{prefix}.json", assembly, prefix, target, sizes, shapes)
            files = _publish(Path(draft), Path(folder), prefix)
    except OSError as error:
        raise InputError(f"cannot write the library in {folder}: {error.strerror}") from None
    return Library(target, files, assembly.report)


def _read_model(
    model: Any,
    scheduler: Scheduler,
    sizes: Sequence[int],
    shapes: _Shapes,
    dynamic: bool,
    weights: str | None,
) -> Source:
    if scheduler.target.device.kind != "cpu":
        raise TargetError("a GPU library holds a single workload; a model is exported for a CPU")
    read = partial(optimise, model, weights=weights)
    graph = tuned_form(read(), partial(read, as_released=True), scheduler, sizes, shapes)
    if graph.fallback:
        raise InputError("a library runs by itself, so it can have no fallback")
    model_inputs = ModelInputs(graph, sizes, shapes)
    model_inputs.require_shapes("a library")
    given, typical = model_inputs.given_sizes, model_inputs.typical()[-1]
    fixed = model_inputs.image_sides if dynamic else given.keys()
    fuse_chains(graph, model_inputs, scheduler)
    pin_sizes(graph, {name: given[name] for name in fixed})
    conditions = conditions_of(graph)
    fuse_elementwise(graph)
    name = Path(model).stem if isinstance(model, str | os.PathLike) else "model"
    open_sizes = {name: size for name, size in typical.items() if name not in fixed}
    return Source(graph, open_sizes, conditions, frozenset(), name)


def _read_workload(given: Any, scheduler: Scheduler) -> Source:
    workload, graph = as_workload(given), Graph()
    if workload.is_dynamic and scheduler.target.device.kind != "cpu":
        raise InputError('a GPU library has fixed shapes, so give a size in place of "?"')
    Catalog(workload.typical()[-1], scheduler.target)  # for its refusal, if no template has the op
    at = Substitution({UNKNOWN: Dim(_BATCH)})
    inputs = [graph.input(n, at(t.shape), dtype=t.dtype) for n, t in workload.input_types.items()]
    fields = {  # those with a "?" are inferred from the inputs
        name: value
        for name, value in workload.identity().items()
        if name not in _NO_FIELDS and f'"{UNKNOWN}"' not in json.dumps(value)
    }
    outputs = graph.apply(workload.op, *inputs, name="y", **{"dtype": workload.dtype} | fields)
    graph.output(*(outputs if isinstance(outputs, tuple) else [outputs]))
    bound = frozenset(value for value in inputs if value.name in _CONSTANTS)
    typical = {_BATCH: workload.sizes[-1]} if workload.is_dynamic else {}
    return Source(graph, typical, conditions_of(graph), bound, workload.name or workload.op)


def _write_cpu(
    folder: Path, assembly: Assembly, prefix: str, target: ResolvedTarget, cc: str
) -> None:
    (folder / f"{prefix}.h").write_text(print_header(assembly, prefix, target, is_gpu=False))
    (folder / f"{prefix}.o").write_bytes(cpu_object(assembly, prefix, target))
    if assembly.weights:
        with (folder / f"{prefix}.weights").open("wb") as file:
            file.truncate(assembly.weight_bytes)
            for value, offset in assembly.weights.items():
                file.seek(offset)
                file.write(np.asarray(value.data).tobytes())
    if cc != "none":
        _link(folder, prefix, cc, needs_openmp=target.threads > 1)


def _write_cuda(
    folder: Path, assembly: Assembly, prefix: str, target: ResolvedTarget, cc: str
) -> None:
    (folder / f"{prefix}.h").write_text(print_header(assembly, prefix, target, is_gpu=True))
    (folder / f"{prefix}.cu").write_text(cuda_source(assembly, prefix))


_WRITERS = {"cpu": _write_cpu, "cuda": _write_cuda}


def _publish(draft: Path, folder: Path, prefix: str) -> list[Path]:
    """In place of an earlier build's files, and of no others."""
    sources = [folder / f"{prefix}.{suffix}" for suffix in ("json", "h")]
    is_rebuild = sources[0].exists()
    for source in filter(Path.exists, sources):
        with source.open("rb") as file:
            if not re.search(_OUR_MARK, file.read(1000)):
                raise InputError(f"{source} is not from tuner; choose another folder or prefix")
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / file.name for file in sorted(draft.iterdir())]
    for path in files:  # a running program keeps the library that it has loaded
        Path(shutil.move(draft / path.name, f"{path}.part")).replace(path)
    earlier = (f"{prefix}.o", f"{prefix}.cu", f"{prefix}.weights", f"lib{prefix}.so")
    for stale in {folder / name for name in earlier}.difference(files) if is_rebuild else ():
        stale.unlink(missing_ok=True)
    return files


def _link(folder: Path, prefix: str, cc: str, needs_openmp: bool) -> None:
    name, advice = f"lib{prefix}.so", "name a C compiler for the target with --cc, or `none`"
    flags = ["-shared", f"-Wl,-soname,{name}", "-Wl,--no-undefined"]
    if needs_openmp:
        flags.append("-fopenmp")
    try:
        command: list[Any] = [
            *shlex.split(cc),
            *flags,
            folder / f"{prefix}.o",
            "-o",
            folder / name,
            "-lm",
        ]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot run {cc!r}: {getattr(error, 'strerror', error)}; {advice}"
        ) from None
    if result.returncode:
        cause = next(iter(result.stderr.splitlines()), f"status {result.returncode}")
        raise CompileError(
            f"{cc} could not link {name}: {cause.replace(f'{folder}/', '')}; {advice}"
        )


def _write_manifest(
    path: Path,
    assembly: Assembly,
    prefix: str,
    target: ResolvedTarget,
    sizes: Sequence[int] | None,
    shapes: _Shapes,
) -> None:
    """It is a lock file too."""
    sides = {
        "constants": assembly.constants,
        "inputs": assembly.inputs,
        "outputs": assembly.outputs,
    }
    library: dict[str, Any] = {"tuner": __version__, "prefix": prefix}
    library |= {side: [*map(_describe, sides[side])] for side in sides}
    library["sizes"] = [size.label for size in assembly.sizes]
    typical = {name: dimensions(shape) for name, shape in (shapes or {}).items()}
    schedules = (entry.schedule for entry in assembly.report if entry.schedule)
    write_lock(
        path, target, schedules, sizes=dimensions(sizes or ()), shapes=typical, library=library
    )


def _describe(argument: Argument) -> dict[str, Any]:
    name, label, tensor, parameter = argument
    shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    names = {"name": name, "label": label, "parameter": parameter}
    return names | {"shape": shape, "dtype": tensor.dtype.name}
