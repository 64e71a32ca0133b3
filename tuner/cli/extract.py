"""`tuner workloads`."""

from pathlib import Path
from typing import Annotated

import typer

import tuner
from tuner.cli import options


def workloads(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file.")],
    target: options.Target = "cpu",
    threads: options.Threads = None,
    isa: options.Isa = None,
    sizes: options.Sizes = None,
    shape: options.Shapes = None,
    fallback: options.Fallback = None,
    weights: options.Weights = None,
    tf32: options.Tf32 = False,
    plugin: options.Plugins = None,
    db: options.Db = None,
    json: Annotated[
        bool, typer.Option("--json", help="Print a body for the service's POST /v1/jobs.")
    ] = False,
) -> None:
    """List what there is to tune in a model, and how often each is used."""
    from tuner.cli import output
    from tuner.compiler.model_job import model_job
    from tuner.files.values import parse_typical
    from tuner.logs import open_log
    from tuner.ops.workload import spell
    from tuner.runtime.devices import resolve

    typical = parse_typical(sizes, shape, fallback, weights)
    with open_log(db) as log:
        resolved = resolve(tuner.Target(target, threads, isa=isa), log)
    body = model_job(model, Path(model).name, resolved, tf32=tf32, **typical)
    if json:
        output.print_json([body], single=True)
        return
    rows = list(zip(body["uses"], map(spell, body["workloads"]), strict=True))
    output.print_table([">uses", "workload"], rows)
    output.print_lines(f"{resolved}: {len(rows)} workloads")
