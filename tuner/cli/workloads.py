"""Reads workloads from the words of a command, or from the files that they name."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tuner
from tuner.core.errors import InputError, WorkloadError
from tuner.core.target import TargetLike
from tuner.core.workload import Workload

_WORDS = {"true": True, "false": False, "null": None}


def read_workloads(
    words: Sequence[str], target: TargetLike = "cpu", db: str | None = None, **typical: Any
) -> list[Workload]:
    """A model's are those that can be tuned on the target, at its `typical` sizes and shapes."""

    def read(word: str) -> list[Workload]:
        if not names_model(word):
            return read_file(Path(word))
        if found := tuner.workloads(word, target, db=db, **typical):
            return found
        raise InputError(f"{word} has nothing that can be tuned")

    if any(typical.values()) and not any(map(names_model, words)):
        raise InputError("--sizes and --shape are for a model")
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
        pairs.append((field, text if field == "name" else parse_value(text)))
    return [Workload.from_dict(_without_repeats([("op", words[0]), *pairs]))]


def names_model(word: str) -> bool:
    return word.lower().endswith(".onnx") and _names_file(word)


def parse_typical(sizes: str | None, shapes: Sequence[str] | None) -> dict[str, Any]:
    """`--sizes` and `--shape`, as `tuner.compile` takes them."""
    pairs = [shape.rpartition("=") for shape in shapes or ()]
    for name, _, text in pairs:
        if not name:
            raise InputError(f"--shape must be as in x=1,3,224,224, not {text!r}")
    return {
        "sizes": None if sizes is None else parse_value(f"[{sizes.strip('[]()')}]"),
        "shapes": {name: parse_value(text) for name, _, text in pairs},
    }


def is_single(words: Sequence[str], workloads: Sequence[Any]) -> bool:
    """Whether `--json` prints one object. A file gives a list, however many it holds."""
    return not _names_file(words[0]) and len(workloads) == 1


def parse_value(text: str) -> Any:
    """A number, a word, or a list: `1,3,8,8`, `1x3x8x8`, `[1, 3, 8, 8]` or `(1, 3, 8, 8)`."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "()") or "," in text:
        return [_parse_scalar(item) for item in text.strip("[]()").removesuffix(",").split(",")]
    if re.fullmatch(r"(\d+|\?)(x\d+)+", text):
        return [_parse_scalar(item) for item in text.split("x")]
    return _parse_scalar(text)


def read_file(path: Path) -> list[Workload]:
    """A JSON file of one workload or a list of them, in UTF-8, UTF-16 or UTF-32."""
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path} is not valid JSON: {error.msg} at {place}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not JSON text in UTF-8 or UTF-16") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None

    workloads = []
    for number, item in enumerate(content if isinstance(content, list) else [content], start=1):
        try:
            workloads.append(Workload.from_dict(item))
        except WorkloadError as error:
            raise InputError(f"{path}, workload {number}: {error}") from None
    if not workloads:
        raise InputError(f"{path} lists no workloads")
    return workloads


def _names_file(word: str) -> bool:
    return not word.isidentifier() and ("=" not in word or os.path.lexists(word))


def _parse_scalar(text: str) -> Any:
    text = text.strip().strip("\"'")
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return _WORDS.get(text.lower(), text)


def _without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field, value in pairs:
        if field in fields:
            raise WorkloadError(field, "is given twice")
        fields[field] = value
    return fields
