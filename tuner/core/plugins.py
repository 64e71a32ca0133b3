"""Users' modules that register ops and templates. Only whoever starts a process names them."""

import os
import sys
import warnings
from functools import cache
from importlib import import_module
from pathlib import Path

from tuner.core.blame import describe_error, note_plugin
from tuner.core.errors import InputError, TunerWarning

ENTRY_POINTS = "tuner.plugins"


def load_plugin(name: str | os.PathLike[str]) -> None:
    """Import a module by its name, or a `.py` file by its path."""
    name = os.fspath(name)
    path = Path(name if name.endswith(".py") else f"{name}.py").absolute()
    if is_file := path.is_file():
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # where measuring processes will look too
    elif name.endswith(".py"):
        raise InputError(f"cannot load the plug-in {name}: there is no such file")
    note_plugin(module_name := path.stem if is_file else name)
    try:
        module = import_module(module_name)
    except Exception as error:
        raise InputError(f"cannot load the plug-in {name}: {describe_error(error)}") from error
    if name.endswith(".py") and not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise InputError(f"cannot load the plug-in {name}: another module is named {path.stem}")


@cache
def load_installed_plugins() -> None:
    """One that is broken must not stop work that does without it."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        note_plugin(entry.module)
        try:
            import_module(entry.module)
        except Exception as error:
            problem = f"cannot load the plug-in {entry.name}: {describe_error(error)}"
            warnings.warn(problem, TunerWarning, stacklevel=2)
