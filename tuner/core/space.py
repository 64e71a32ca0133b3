"""Knobs and their values. A space is sampled and walked, never enumerated up front."""

import itertools
import math
import numbers
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeGuard

from tuner.core.errors import ConfigError, suggest

_LONG_KNOB = 24  # values


class Config(dict[str, Any]):
    """A value for each knob: a plain dictionary whose knobs also read as attributes."""

    def __getattr__(self, knob: str) -> Any:
        try:
            return self[knob]
        except KeyError:
            raise AttributeError(f"this config has no knob {knob!r}") from None


def config_key(config: Mapping[str, Any]) -> Hashable:
    return frozenset(config.items())


class Space:
    """The configs that give each knob one of its values and pass `valid`.

    List a knob's values in their natural order: the search takes neighbours to be alike.
    `features` may describe a config to the cost model with more numbers than its knobs.
    """

    def __init__(
        self,
        knobs: Mapping[str, Iterable[Any]],
        valid: Callable[[Config], bool] | None = None,
        features: Callable[[Config], Mapping[str, float]] | None = None,
    ) -> None:
        if not isinstance(knobs, Mapping):
            raise ConfigError(f"a space maps each knob to its values, not {knobs!r}")
        self.knobs = {knob: _distinct(knob, values) for knob, values in knobs.items()}
        self._valid = valid
        self._features = features

    @cached_property
    def _positions(self) -> dict[str, dict[Any, int]]:
        return {knob: {v: i for i, v in enumerate(values)} for knob, values in self.knobs.items()}

    @property
    def size(self) -> int:
        """The number of combinations, valid or not."""
        return math.prod(len(values) for values in self.knobs.values())

    def __iter__(self) -> Iterator[Config]:
        """The valid configs in grid order, made one at a time."""
        for values in itertools.product(*self.knobs.values()):
            config = Config(zip(self.knobs, values, strict=True))
            if self.is_valid(config):
                yield config

    def __contains__(self, config: Mapping[str, Any]) -> bool:
        try:
            return self.is_valid(self.canonical(config))
        except ConfigError:
            return False

    def is_valid(self, config: Config) -> bool:
        return self._valid is None or bool(self._valid(config))

    def canonical(self, config: Mapping[str, Any]) -> Config:
        """The config in this space's own order and values; `valid` is not asked."""
        if not isinstance(config, Mapping):
            raise ConfigError(f"a config maps each knob to a value, not {config!r}")
        for knob in config:
            if knob not in self.knobs:
                raise ConfigError(f"there is no knob {knob!r}; {suggest(knob, self.knobs)}")
        for knob, values in self.knobs.items():
            if knob not in config:
                raise ConfigError(f"the config gives no value for {knob!r}")
            if config[knob] not in values:
                raise ConfigError(f"{knob} must be one of {list(values)}, not {config[knob]!r}")
        return Config(
            (knob, values[values.index(config[knob])]) for knob, values in self.knobs.items()
        )

    def draw(self, rng: random.Random) -> Config:
        """A random combination, which may not be valid."""
        return Config((knob, rng.choice(values)) for knob, values in self.knobs.items())

    def sample(self, rng: random.Random, attempts: int = 10_000) -> Config | None:
        """A random valid config, or None if so many attempts find none."""
        return next(filter(self.is_valid, (self.draw(rng) for _ in range(attempts))), None)

    def neighbours(self, config: Config) -> Iterator[Config]:
        """The combinations that differ in one knob. Along a long knob, they thin out."""
        for knob, values in self.knobs.items():
            own = self._positions[knob][config[knob]]
            positions: Iterable[int] = range(len(values))
            if len(values) > _LONG_KNOB:
                steps = (1 << shift for shift in range(len(values).bit_length()))
                positions = (own + sign * step for step in steps for sign in (-1, 1))
            for position in positions:
                if position != own and 0 <= position < len(values):
                    yield Config(config, **{knob: values[position]})

    def nearest(self, config: Mapping[str, Any]) -> Config | None:
        """The combination most like a config of another space, if that has every knob."""
        if not self.knobs.keys() <= config.keys():
            return None
        return Config((knob, closest(values, config[knob])) for knob, values in self.knobs.items())

    @property
    def parts(self) -> Mapping[Any, "Space"]:
        """The plain spaces that this one is made of."""
        return {None: self}

    def part_of(self, config: Mapping[str, Any]) -> Any:
        """The key, in `parts`, of the one that holds a config."""
        return None

    def features(self, config: Config) -> Mapping[str, float]:
        """What is known of a config beyond its knobs."""
        return self._features(config) if self._features else {}


class UnionSpace(Space):
    """Several spaces side by side. The knob `selector` says which one a config belongs to."""

    def __init__(self, selector: str, parts: Mapping[str, Space]) -> None:
        super().__init__({selector: parts})
        self._selector = selector
        self._parts = dict(parts)

    @property
    def size(self) -> int:
        return sum(part.size for part in self._parts.values())

    def __iter__(self) -> Iterator[Config]:
        for name, part in self._parts.items():
            yield from (self._join(name, config) for config in part)

    def is_valid(self, config: Config) -> bool:
        name, rest = self._split(config)
        return self._parts[name].is_valid(rest)

    def canonical(self, config: Mapping[str, Any]) -> Config:
        if isinstance(config, Mapping):
            super().canonical({knob: config[knob] for knob in self.knobs if knob in config})
        else:
            super().canonical(config)
        name, rest = self._split(config)
        return self._join(name, self._parts[name].canonical(rest))

    def draw(self, rng: random.Random) -> Config:
        name = rng.choice(self.knobs[self._selector])
        return self._join(name, self._parts[name].draw(rng))

    def neighbours(self, config: Config) -> Iterator[Config]:
        return self._parts[config[self._selector]].neighbours(config)

    def nearest(self, config: Mapping[str, Any]) -> Config | None:
        part = self._parts.get(config.get(self._selector, ""))
        knobs = part.nearest(config) if part else None
        return None if knobs is None else self._join(config[self._selector], knobs)

    @property
    def parts(self) -> Mapping[Any, Space]:
        return self._parts

    def part_of(self, config: Mapping[str, Any]) -> Any:
        return config[self._selector]

    def features(self, config: Config) -> Mapping[str, float]:
        name, rest = self._split(config)
        return self._parts[name].features(rest)

    def _split(self, config: Mapping[str, Any]) -> tuple[str, Config]:
        rest = Config(config)
        return rest.pop(self._selector), rest

    def _join(self, name: str, config: Config) -> Config:
        return Config({self._selector: name, **config})


def is_amount(value: object) -> TypeGuard[float]:
    """Whether a knob's value is a size or a count, and not merely a choice."""
    is_number = isinstance(value, int | float | numbers.Real) and not isinstance(value, bool)
    return is_number and 0 <= value < 2**100  # type: ignore[operator]


def closest(values: Sequence[Any], wanted: Any) -> Any:
    """`wanted` if it is one of the values; else the nearest amount by ratio, or the first."""
    if wanted in values:
        return values[values.index(wanted)]
    if not is_amount(wanted):
        return values[0]
    amounts = filter(is_amount, values)
    return min(amounts, key=lambda v: abs(math.log((v + 0.5) / (wanted + 0.5))), default=values[0])


def _distinct(knob: str, values: Iterable[Any]) -> tuple[Any, ...]:
    if not isinstance(knob, str):
        raise ConfigError(f"a knob's name must be text, not {knob!r}")
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ConfigError(f"knob {knob!r} needs a list of values, not {values!r}")
    try:
        distinct = tuple(dict.fromkeys(values))
    except TypeError:
        raise ConfigError(f"the values of knob {knob!r} must be hashable") from None
    if not distinct:
        raise ConfigError(f"knob {knob!r} has no values")
    return distinct
