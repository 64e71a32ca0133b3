"""C names for a model's inputs, outputs and sizes, as near to its own as C and C++ allow."""

import re

_RESERVED = """
alignas alignof and asm auto bitand bitor bool break case catch char class compl complex concept
const consteval constexpr constinit continue decltype default delete do double else enum errno
explicit export extern false float for friend goto i if imaginary inline int linux long mutable
namespace new noexcept noreturn not null nullptr operator or private protected public register
requires restrict return short signed sizeof static stderr stdin stdout struct switch template this
throw true try typedef typeid typename typeof union unix unsigned using virtual void volatile while
xor packed workspace weights stream output shape
"""
_LONGEST = 60


class Names:
    """Gives out distinct C names.

    No two differ only in case, as each is part of a macro's name too.
    """

    def __init__(self) -> None:
        self._taken = set(_RESERVED.split())

    def add(self, label: str, position: str) -> str:
        """Return a new C name for a label. `position` is its name by place, such as `input0`."""
        name = "_".join(re.findall(r"[A-Za-z0-9]+", label))[:_LONGEST]
        if not name[:1].isalpha():
            name = "_".join(filter(None, [position, name]))
        # Keywords of several words, types, the standard macros, and other places' names.
        is_special = re.fullmatch(
            r"(?i:(input|output|constant|size)\d+)|\w+_(t|cast|eq|local|assert)|co_\w+|[A-Z\d_]{3,}",
            name,
        )
        while name.lower() in self._taken or (is_special and name != position):
            name, is_special = f"{name}_", None
        self._taken.add(name.lower())
        return name
