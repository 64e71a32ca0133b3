"""`tuner bench`."""

import warnings
from typing import Annotated, Any

import typer

import tuner
from tuner.cli import options


def bench(
    workload: options.Workloads,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PEER",
            help="onnxruntime, openvino, onednn, pytorch or none.  [default: all that can run]",
        ),
    ] = None,
    target: options.LockedTarget = None,
    threads: options.Threads = None,
    isa: options.Isa = None,
    strict: options.Strict = False,
    lock: options.Lock = None,
    sizes: options.Sizes = None,
    shape: options.Shapes = None,
    fallback: options.Fallback = None,
    weights: options.Weights = None,
    inputs: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A model's inputs, as .npz.  [default: random data]"),
    ] = None,
    plugin: options.Plugins = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Time a model or some workloads: tuned, untuned, and in other libraries."""
    from tuner.cli import bench_tables, output
    from tuner.cli.workloads import is_single, names_model, workloads_from
    from tuner.files.values import parse_typical

    typical, is_model = (
        parse_typical(sizes, shape, fallback, weights),
        any(map(names_model, workload)),
    )
    if is_model and len(workload) > 1:
        raise tuner.InputError("give one model, with nothing beside it")
    peers = against and [name for word in against for name in word.split(",") if name != "none"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the outputs of ", tuner.TunerWarning)  # an error, below
        found = tuner.bench(
            workload[0] if is_model else workloads_from(workload, **typical),
            tuner.Target(options.target_or_locked(target, lock), threads, isa=isa),
            against=peers if against else None,
            db=db,
            lock=lock,
            strict=strict,
            inputs=None if inputs is None else _read_arrays(inputs),
            **typical,
        )
    results = found if isinstance(found, list) else [found]
    if json:
        single = len(results) == 1 and (is_model or is_single(workload, results))
        output.print_json([result.to_dict() for result in results], single)
    elif is_model:
        bench_tables.print_models(results)
    else:
        bench_tables.print_workloads(results)
    for problem in filter(None, (result.disagreement for result in results)):
        raise tuner.TunerError(problem)


def _read_arrays(path: str) -> dict[str, Any]:
    import numpy as np

    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except OSError as error:
        raise tuner.InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception:  # NumPy's and zipfile's errors are of many kinds
        raise tuner.InputError(f"{path} is not a file of arrays from numpy.savez") from None
