"""Arguments and flags that several commands share."""

from typing import Annotated

import typer

from tuner.core.plugins import load_plugin

_WORKLOAD_HELP = (
    "An op and its fields, as in `dense m=128 n=768 k=768`, a JSON or CSV list, or an ONNX model."
)

Workloads = Annotated[list[str], typer.Argument(metavar="WORKLOAD", help=_WORKLOAD_HELP)]
OptionalWorkloads = Annotated[
    list[str] | None, typer.Argument(metavar="WORKLOAD", help=_WORKLOAD_HELP)
]
Target = Annotated[
    str,
    typer.Option(
        "--target", metavar="TARGET", help="`cpu`, `cuda[:N]`, or a name from `tuner devices`."
    ),
]
LockedTarget = Annotated[
    str | None,
    typer.Option(
        "--target",
        metavar="TARGET",
        help="`cpu`, `cuda[:N]`, or a name from `tuner devices`.  [default: --lock's, else cpu]",
    ),
]
Threads = Annotated[
    int | None, typer.Option("--threads", metavar="N", help="[default: the device's cores]")
]
Isa = Annotated[
    str | None,
    typer.Option("--isa", metavar="NAME", help="A narrower instruction set, such as avx2."),
]
Db = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="LOG",
        help="A SQLite path, a database URL or a service.  [default: $TUNER_DB, else your own]",
    ),
]
Broker = Annotated[
    str | None,
    typer.Option("--broker", metavar="URL", envvar="TUNER_BROKER", help="RabbitMQ: amqp or amqps."),
]
BrokerCa = Annotated[
    str | None,
    typer.Option(
        "--broker-ca",
        metavar="FILE",
        envvar="TUNER_BROKER_CA",
        help="The authority of its certificate.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Strict = Annotated[bool, typer.Option("--strict", help="Fail unless it was tuned.")]
Lock = Annotated[
    str | None,
    typer.Option("--lock", metavar="FILE", help="Take the target and the schedules from here."),
]
RecordMisses = Annotated[
    bool, typer.Option("--record-misses", help="Note what is not tuned, for `tune --missed`.")
]
Sizes = Annotated[
    str | None,
    typer.Option("--sizes", metavar="LIST", help="A model's typical batches.  [default: 1,16]"),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="INPUT=SHAPE", help="A typical shape, as in x=1,3,224,224."),
]
Fallback = Annotated[
    str | None,
    typer.Option(metavar="onnxruntime", help="Run there the nodes of a model that tuner lacks."),
]
Tf32 = Annotated[
    bool, typer.Option("--tf32", help="Let a GPU's tensor cores take a model's float32 layers.")
]
Weights = Annotated[
    str | None,
    typer.Option(metavar="FORMAT", help="Round a model's dense weights: int8, int4 or bfloat16."),
]


def target_or_locked(target: str | None, lock: str | None) -> str:
    """Return `--target`; without one, the lock file's kind of device, which stands for its own."""
    if target is not None or lock is None:
        return "cpu" if target is None else target
    from tuner.compiler.lock import Lock

    return Lock(lock).device.kind


def _load_plugins(names: list[str] | None) -> list[str] | None:
    for name in names or ():
        load_plugin(name)
    return names


Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin",
        metavar="MODULE",
        callback=_load_plugins,
        help="A module or .py file with ops and templates.",
    ),
]
