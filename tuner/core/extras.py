"""Optional dependencies."""

from importlib.util import find_spec

from tuner.core.errors import TunerError


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            install = f"pip install '.[{extra}]'"
            raise TunerError(f"{module} is not installed; in tuner's folder, run `{install}`")
