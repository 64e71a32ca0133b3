"""Reads workloads from the words of a command, or from the files that they name."""

import os
from collections.abc import Sequence
from typing import Any

import tuner
from tuner.core.errors import InputError
from tuner.core.target import TargetLike
from tuner.files.workload_list import typed_workload
from tuner.ops.user_kernel import PREFIX
from tuner.ops.workload import Workload


def workloads_from(
    words: Sequence[str], target: TargetLike = "cpu", db: str | None = None, **typical: Any
) -> list[Workload]:
    """A model's are those that can be tuned on the target, at its `typical` sizes and shapes."""

    def read(word: str) -> list[Workload]:
        if not names_model(word):
            return tuner.read_workloads(word)
        if found := tuner.workloads(word, target, db=db, **typical):
            return found
        raise InputError(f"{word} has nothing that can be tuned")

    if any(typical.values()) and not any(map(names_model, words)):
        raise InputError("--sizes, --shape, --fallback, --weights and --tf32 are for a model")
    if _names_file(words[0]):
        if fields := [word for word in words if "=" in word and not os.path.lexists(word)]:
            raise InputError(f"{fields[0]!r} is a field, but {words[0]} is a file and not an op")
        return [workload for word in words for workload in read(word)]
    if "=" in words[0]:
        raise InputError(f"name the op before its fields, as in `dense {words[0]} ...`")
    pairs = []
    for word in words[1:]:
        field, equals, text = word.partition("=")
        if not equals:
            raise InputError(f"expected field=value, not {word!r}")
        pairs.append((field, text))
    return [typed_workload([("op", words[0]), *pairs])]


def names_model(word: str) -> bool:
    return word.lower().endswith(".onnx") and _names_file(word)


def is_single(words: Sequence[str], workloads: Sequence[Any]) -> bool:
    """Whether `--json` prints one object. A file gives a list, however many it holds."""
    return not _names_file(words[0]) and len(workloads) == 1


def _names_file(word: str) -> bool:
    return not word.removeprefix(PREFIX).isidentifier() and (
        "=" not in word or os.path.lexists(word)
    )
