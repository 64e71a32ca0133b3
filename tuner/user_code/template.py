"""The template of a user's kernel: it gives the knobs and their constraint, and writes no IR."""

import inspect
import itertools
import pickle
import random
import typing
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from pydantic import TypeAdapter

from tuner.codegen.builder import Builder
from tuner.core.errors import ConfigError, TuningError
from tuner.core.space import Config, Space, config_key
from tuner.core.target import ResolvedTarget
from tuner.ops.user_kernel import PREFIX, KernelOp, not_generated
from tuner.templates.catalog import Catalog
from tuner.templates.knob import Knob
from tuner.templates.template import Template
from tuner.user_code.arrays import StandIn, view_of
from tuner.user_code.code import Call, Named, digest_of
from tuner.user_code.declaration import Declaration
from tuner.user_code.samples import Samples

_SCANNED_CONFIGS = 100_000  # in order, for the first valid one; then some are drawn
_BASELINES, _FIRST_BASELINES = 8, 3


class UserTemplate(Template[KernelOp]):
    """The base of users' kernels' templates. `template_of` makes a subclass for each kernel."""

    has_good_default = False
    declaration: ClassVar[Declaration]
    check_digest: ClassVar[str]
    """The `Check.digest` of the declaration. Only a template that is to be measured has one."""
    arguments: ClassVar[Named | None] = None
    """Those of the call that is tuned or looked up, without their arrays' values."""
    samples_file: ClassVar[Path | None] = None
    """The pickled `Samples` of that call. Without it, the declaration's function makes them."""

    def __init__(self, op: KernelOp, target: ResolvedTarget) -> None:
        super().__init__(op, target)
        self.target = target
        vars(self)["dtypes"] = (op.dtype,)

    def knobs(self) -> Mapping[str, Knob]:
        return self.declaration.knobs

    def violation(self, config: Config) -> str | None:
        return self.declaration.violation(users_config(config), self._stand_ins, self.target)

    def default(self) -> Config:
        """Return the first valid config, beginning with each knob at its default."""
        knobs = self.knobs()
        ordered = [dict.fromkeys([knob.default, *knob.values]) for knob in knobs.values()]
        for values in itertools.islice(itertools.product(*ordered), _SCANNED_CONFIGS):
            if not self.violation(config := Config(zip(knobs, values, strict=True))):
                return config
        if drawn := self._space.sample(random.Random(0)):
            return drawn
        raise ConfigError(f"no config of {self.declaration.name} is valid for these arguments")

    def baselines(self) -> list[Config]:
        """Return the configs of which the first sound one stands for a missing reference.

        Every process and worker has the same list, so all judge alike. It ends with configs from
        all over the space, in case one value of a knob spoils all the first.
        """
        if self.declaration.check.reference:
            return []
        space, rng = self._space, random.Random(0)
        first = space if space.size <= _SCANNED_CONFIGS else ()
        drawn = (space.sample(rng, attempts=1000) for _ in range(4 * _BASELINES))
        configs = [self.default(), *itertools.islice(first, _FIRST_BASELINES), *drawn]
        distinct = {config_key(config): config for config in configs if config is not None}
        return [Config(template=self.name, **config) for config in distinct.values()][:_BASELINES]

    def kernel(self, k: Builder, config: Config) -> None:
        raise not_generated(self.op.name)

    def fingerprint(self, config: Config) -> str:
        return digest_of([self.op.source, self.check_digest, repr(sorted(config.items()))])

    def check_source(self) -> None:
        """Refuse to measure other source than the workload's."""
        if (own := self.declaration.digest()) != self.op.source:
            raise TuningError(
                f"the source of {self.declaration.name} is {own} on this machine, and "
                f"{self.op.source} is to be tuned; it has been edited, or the copies differ"
            )

    @cached_property
    def samples(self) -> Samples:
        """The sample arguments.

        They run a user's code and may be large, so only a child asks for them.
        """
        if self.samples_file:
            stored: Samples = pickle.loads(self.samples_file.read_bytes())
            return stored
        assert self.declaration.samples
        made = self.declaration.samples(**self._sample_fields)
        if isinstance(made, Mapping):
            call = Call((), dict(made))
        else:
            call = Call(tuple(made) if isinstance(made, tuple | list) else (made,), {})
        return Samples.of(call, self.declaration.code.name_arguments(call))

    @cached_property
    def plain_call(self) -> Call:
        """The samples on the host, for a compiler to see their types."""
        blocks = self.samples.blocks
        return self.samples.call(lambda a: view_of(blocks[a.block].content, a.offset, a.type))

    @cached_property
    def _space(self) -> Space:
        values = {name: knob.values for name, knob in self.knobs().items()}
        return Space(values, lambda config: self.violation(config) is None)

    @cached_property
    def _stand_ins(self) -> Named:
        """The arguments as `valid` sees them. With no call, one that is not in the key is None."""
        if self.arguments is not None:
            return self.arguments
        fields = self._sample_fields
        return {
            name: StandIn(value) if isinstance(value := fields.get(name), tuple) else value
            for name in self.declaration.code.parameters()
        }

    @cached_property
    def _sample_fields(self) -> dict[str, Any]:
        assert self.declaration.samples
        given, signature = (
            self.op.key_fields(),
            inspect.signature(self.declaration.samples, eval_str=True),
        )
        return {n: sample_field(p, given[n]) for n, p in signature.parameters.items() if n in given}


def template_of(declaration: Declaration, kind: str, **more: Any) -> type[UserTemplate]:
    """Return a template class for a kernel. `more` holds the class's other attributes."""
    name = PREFIX + declaration.name
    attributes = {"name": name, "ops": (name,), "kind": kind, "declaration": declaration}
    return type(declaration.name, (UserTemplate,), {**attributes, "__module__": __name__, **more})


def user_template(catalog: Catalog) -> UserTemplate | None:
    """Return the template of a catalog that is a user's kernel's."""
    return next((t for t in catalog.templates.values() if isinstance(t, UserTemplate)), None)


def users_config(config: Mapping[str, Any]) -> Config:
    """Return a config with only the user's own knobs."""
    return Config((knob, value) for knob, value in config.items() if knob != "template")


def sample_field(parameter: inspect.Parameter, value: Any) -> Any:
    """Return a workload's field in the type that a parameter of `samples` declares."""
    wanted = parameter.annotation
    if wanted is parameter.empty:
        wanted = float if isinstance(parameter.default, float) else Any
    if typing.get_origin(wanted) in (tuple, list) and not isinstance(value, tuple | list):
        value = [value]
    return TypeAdapter(wanted).validate_python(tuple(value) if isinstance(value, list) else value)
