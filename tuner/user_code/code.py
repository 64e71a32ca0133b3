"""The contract of a user's code, whatever its language."""

import base64
import hashlib
import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from cachetools import LRUCache, cached

from tuner.codegen.artifact import Binary
from tuner.core.blame import describe_error
from tuner.core.errors import InputError
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget

_DIGEST_CHARACTERS = 12

Named = Mapping[str, Any]
"""A call's arguments by their parameters' names, in the parameters' order."""


class Call(NamedTuple):
    """A call's arguments as the caller passed them, without any knob."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Loaded(ABC):
    """One config of a user's code, ready for arguments of the types that it was loaded for."""

    @abstractmethod
    def bind(self, call: Call) -> Callable[[], Any]:
        """Return a function that runs it on these arguments, and does as little else as it can."""

    def run(self, call: Call) -> Any:
        """Run it for a user, whose arrays may need to be moved."""
        return self.bind(call)()


class Code(ABC):
    """A user's kernel in some language, which builds and loads one config at a time.

    It must pickle, and need no compiler or device until it is built.
    """

    kind: ClassVar[str | None]
    """The kind of device that it is written for. None if it may use either."""
    is_compiled: ClassVar[bool]
    """Whether `build` does any work. If not, its first call may compile."""

    @abstractmethod
    def digest(self) -> str:
        """Identify the source as it is now, with all that it includes or calls."""

    @abstractmethod
    def parameters(self) -> Sequence[str]:
        """Return the names of its parameters, as far as they can be told."""

    @abstractmethod
    def name_arguments(self, call: Call) -> Named:
        """Raise `ArrayError` unless it can take these arguments."""

    @abstractmethod
    def place(self) -> str:
        """Return its file and line, for a failure that has none of its own."""

    @abstractmethod
    def compiler_version(self, target: ResolvedTarget) -> str:
        """Raise `TargetError` if the compiler is missing."""

    def violation(self, config: Config, named: Named, target: ResolvedTarget) -> str | None:
        """Return why the device cannot take a config, if that is known without compiling."""
        return None

    def build(self, config: Config, call: Call, target: ResolvedTarget) -> Binary:
        """Compile a config, or raise `CompileError`. `ArrayError` blames the arguments instead."""
        return Binary(b"")

    @abstractmethod
    def load(self, binary: Binary, config: Config, call: Call, target: ResolvedTarget) -> Loaded:
        """Load what `build` gave."""


def digest_of(parts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode(errors="surrogatepass")).digest())
    return base64.b32encode(digest.digest()).decode().lower()[:_DIGEST_CHARACTERS]


def ask(what: str, function: Callable[..., Any], named: Named, *leading: Any) -> Any:
    """Call a user's helper, such as `valid`, with some `leading` values and then the arguments."""
    args, kwargs = arguments_for(what, function, named, len(leading))
    try:
        return function(*leading, *args, **kwargs)
    except Exception as error:
        raise InputError(f"{what} raised {describe_error(error)}") from error


def arguments_for(what: str, function: Callable[..., Any], named: Named, leading: int) -> Call:
    """Return what a user's helper takes after its `leading` parameters.

    One that needs as many as there are arguments gets them in order. Any other gets those it names.
    """
    parameters = list(_kept_signature(function)[1].parameters.values())[leading:]
    keywords = {p.name for p in parameters if p.kind == p.KEYWORD_ONLY and p.name in named}
    others = [name for name in named if name not in keywords]
    plain = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    wanted = [p.name for p in plain if p.default is p.empty or p.name in named]
    if len(wanted) == len(others) or any(p.kind == p.VAR_POSITIONAL for p in parameters):
        return Call(tuple(named[name] for name in others), {name: named[name] for name in keywords})
    if unknown := [name for name in wanted if name not in named]:
        advice = f"it may take all of ({', '.join(named)}) in order, or some by these names"
        raise InputError(f"{what} takes {unknown[0]!r}, which is no argument; {advice}")
    return Call((), {name: named[name] for name in (*wanted, *keywords)})


@cached(LRUCache(256), key=id, lock=threading.Lock())
def _kept_signature(function: Callable[..., Any]) -> tuple[object, inspect.Signature]:
    """The function is kept with it, so that no other can come to have its `id`."""
    return function, inspect.signature(function)
