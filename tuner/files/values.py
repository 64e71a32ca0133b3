"""Values of fields, as people type them in a command or a cell."""

import re
from collections.abc import Sequence
from typing import Any

from tuner.core.errors import InputError

MAX_LENGTH = 1000

_WORDS = {"true": True, "false": False, "null": None}
_TIMES = r"\s*[xX\u00d7*]\s*"
_INNER_LIST = r"[\[(][^][()]*[])]"
_ITEM = r"(?:\d+(?:\.0+)?|\?)"


def parse_value(text: str) -> Any:
    """A number, a word, or a list: `1,3,8,8`, `1x3x8x8`, `1 3 8 8`, `[1, 3, 8, 8]` or `(1, 3)`.

    A list of lists has brackets round each: `[[8, 20], [20, 16]]`.
    """
    if len(text) > MAX_LENGTH:
        raise ValueError(f"is over {MAX_LENGTH} characters long")
    text = text.strip()
    is_bracketed = text[:1] + text[-1:] in ("[]", "()")
    inner = text[1:-1].strip() if is_bracketed else text
    if is_bracketed and re.fullmatch(rf"{_INNER_LIST}(?:\s*,\s*{_INNER_LIST})*", inner):
        return [parse_value(item) for item in re.findall(_INNER_LIST, inner)]
    if re.search("[,;]", inner):
        items = re.split("[,;]", inner.removesuffix(","))
    elif re.fullmatch(rf"{_ITEM}(?:(?:{_TIMES}|\s+){_ITEM})+", inner):
        items = re.split(rf"{_TIMES}|\s+", inner)
    elif is_bracketed:
        items = [inner] if inner else []
    else:
        return _parse_scalar(text)
    if any(re.fullmatch(r"\s*0\d+\s*", item) for item in items):
        raise ValueError(f"{text!r} may be one number or a list; write it as 1000, or as [1, 0]")
    return [None if item.strip() == "None" else _parse_scalar(item) for item in items]


def parse_count(text: str, decimal_commas: bool = False) -> Any:
    """One whole number, which a spreadsheet may have saved as `1,024` or as `128,0`."""
    text = text.strip()
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}(?:[,'\u2019\xa0\u202f]\d{3}){1,6}", text)
    if is_grouped and not (text[-4:-3] == "," and (decimal_commas or text.endswith("000"))):
        return int(re.sub(r"\D", "", text))
    return parse_value(text.replace(",", ".") if re.fullmatch(r"\d+,\d+", text) else text)


def parse_typical(
    sizes: str | None,
    shapes: Sequence[str] | None,
    fallback: str | None = None,
    weights: str | None = None,
) -> dict[str, Any]:
    """Return a model's options from their typed form, as `tuner.compile` takes them."""
    pairs = [shape.rpartition("=") for shape in shapes or ()]
    for name, _, text in pairs:
        if not name:
            raise InputError(f"--shape must be as in x=1,3,224,224, not {text!r}")
    try:
        return {
            "sizes": None if sizes is None else parse_value(f"[{sizes.strip('[]()')}]"),
            "shapes": {name: parse_value(text) for name, _, text in pairs},
            "fallback": fallback,
            "weights": weights,
        }
    except ValueError as error:
        raise InputError(f"--sizes or --shape: {error}") from None


def check_no_decimal_comma(text: str) -> None:
    """For a field that takes a number or a list, where commas may be decimal ones."""
    if match := re.fullmatch(r"(\d+),0+", text):
        number = match[1]
        raise ValueError(f"{text!r} may be one number or two; write {number}, or [{number}, 0]")


def _parse_scalar(text: str) -> Any:
    text = text.strip().strip("\"'")
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        whole, thousands = text.split(".")[0], text.replace(".", "")
        raise ValueError(f"is ambiguous; write {whole} or {thousands}, with no separator")
    if re.fullmatch(r"0\d\d", text):
        raise ValueError(f"{text} looks like the end of a number; write it with no separator")
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return _WORDS.get(text.lower(), text)
