"""The `tuner` command: its subcommands, and how errors become exit codes."""

import io
import os
import sys
import warnings
from typing import Annotated, Any

import typer

import tuner
from tuner.cli import (
    bench,
    best,
    build,
    devices,
    doctor,
    extract,
    jobs,
    log,
    serve,
    show,
    tune,
    worker,
)
from tuner.core.blame import describe_error, users_line
from tuner.core.errors import InputError, TunerError
from tuner.core.system import require_supported_system

app = typer.Typer(
    help="Find the fastest kernel for a workload, log it, and look it up at build time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(tune.tune)
app.command()(bench.bench)
app.command()(best.best)
app.command()(build.build)
app.command()(show.show)
app.command()(extract.workloads)
app.add_typer(log.app, name="log")
app.command()(devices.devices)
app.command()(doctor.doctor)
app.command()(serve.serve)
app.command()(worker.worker)
app.add_typer(jobs.app, name="jobs")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tuner {tuner.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    """Exits 2 for bad input, 1 for any other failure, and 130 after Ctrl-C."""
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a label in an ASCII locale
    try:
        require_supported_system()
        code = app(prog_name="tuner", standalone_mode=False)
        sys.stdout.flush()
        sys.exit(code)
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # as after `| head`
            print(f"error: {error}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting flushes again
        sys.exit(1)
    except typer.TyperException as error:
        message = error.format_message()  # with no arguments at all, the help
        print(message if message.startswith("Usage:") else f"error: {message}", file=sys.stderr)
        sys.exit(error.exit_code)
    except TunerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception as error:
        if not users_line(error):  # a fault of tuner's own is worth its traceback
            raise
        print(f"error: a plug-in raised {describe_error(error)}", file=sys.stderr)
        sys.exit(1)
