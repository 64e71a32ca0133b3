"""Keeps a fork from catching another thread half way through a build.

The child would inherit that thread's locks (tuner's, LLVM's, SQLite's and the import system's)
with no thread to release them.
"""

import logging  # noqa: F401 - see `register_at_fork` below
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

_LONGEST_WAIT = 120  # seconds; a build that needs something of the forking thread's would never end


class _Gate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._depths: Counter[int] = Counter()  # of each thread that is building
        self._waiting_forks = 0
        self.locks: list[AbstractContextManager[object]] = []
        self._held = ExitStack()

    def enter(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            # A stream of new builds must not keep a fork waiting for good.
            self._changed.wait_for(lambda: thread in self._depths or not self._waiting_forks)
            self._depths[thread] += 1

    def leave(self) -> None:
        with self._changed:
            self._depths -= Counter([threading.get_ident()])
            self._changed.notify_all()

    def before_fork(self) -> None:
        self._changed.acquire()
        self._waiting_forks += 1
        self._changed.wait_for(
            lambda: self._depths.keys() <= {threading.get_ident()}, _LONGEST_WAIT
        )
        for lock in self.locks:
            self._held.enter_context(lock)

    def after_fork_in_parent(self) -> None:
        self._held.close()
        self._waiting_forks -= 1
        self._changed.notify_all()
        self._changed.release()

    def after_fork_in_child(self) -> None:
        self._held.close()
        self._changed, self._waiting_forks = threading.Condition(), 0
        for gone in self._depths.keys() - {threading.get_ident()}:
            del self._depths[gone]


_gate = _Gate()
# The latest hook runs first. That of `logging` takes a lock that builds need, so it must be older.
os.register_at_fork(
    before=_gate.before_fork,
    after_in_parent=_gate.after_fork_in_parent,
    after_in_child=_gate.after_fork_in_child,
)


def hold_over_forks(lock: AbstractContextManager[object]) -> None:
    """Have each fork take a library's lock, after all others.

    Threads take it outside builds too.
    """
    _gate.locks.append(lock)


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Another thread's fork waits until this block, or this decorated function, has ended."""
    _gate.enter()
    try:
        yield
    finally:
        _gate.leave()
