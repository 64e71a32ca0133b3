"""The contract of a template."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from tuner.codegen.builder import Builder
from tuner.core.op import Op
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget
from tuner.core.tensor_type import TensorType
from tuner.templates.knob import Knob

OpType = TypeVar("OpType", bound=Op)


class Template(ABC, Generic[OpType]):
    """A family of kernels for an op on a kind of device. Subclass it and `register_template` it.

    It reads the workload's fields from `self.op` and the hardware from `self.device`, never from
    the host. The same workload, target and config must always give the same kernel.
    """

    name: ClassVar[str]
    ops: ClassVar[Sequence[str]]
    kind: ClassVar[str] = "cpu"
    version: ClassVar[int] = 1
    """Raise it when a knob changes its meaning: stored schedules are then no longer exact."""
    dtypes: ClassVar[Sequence[str]] = ("float32",)
    """The values of the op's `dtype` that it takes."""
    low_precision: ClassVar[bool] = False
    """Whether it is offered the layers that have a tensor in another format than float32."""
    any_size: ClassVar[bool] = False
    """Whether `kernel` takes first extents from its tensors; `self.op` holds typical ones."""
    any_shape: ClassVar[bool] = False
    """As `any_size`, for every extent."""
    needs_trial: ClassVar[bool] = False
    """Whether its configs are served only once they have passed a trial on the device. None is
    then a workload's default, or is transferred from another workload."""
    has_good_default: ClassVar[bool] = True
    """Whether its default was chosen to be fast. If not, it is merely the first valid config: the
    search does not build on it, and a look-up prefers any config that was tuned."""

    def __init__(self, op: OpType, target: ResolvedTarget) -> None:
        self.op = op
        self.device = target.device
        self.threads = target.threads

    @classmethod
    def takes_op(cls, op: str) -> bool:
        """Whether it is one of the templates of the op of this name."""
        return op in cls.ops

    def takes_sizes(self, inputs: Mapping[str, TensorType]) -> bool:
        """Whether one kernel can serve inputs with these run-time sizes, which `any_size` or
        `any_shape` allow. If not, a model compiles one for each value of them."""
        return True

    def applies(self) -> bool:
        """Whether this template can compute the workload at all."""
        return True

    def preference(self) -> int:
        """The template that gives the highest supplies the workload's default."""
        return 0

    def knobs(self) -> Mapping[str, Knob]:
        """Return the knobs by name. With none, there is one kernel and nothing to tune."""
        return {}

    def violation(self, config: Config) -> str | None:
        """Why the hardware or the kernel cannot take a config, or None if it is valid."""
        return None

    def default(self) -> Mapping[str, Any]:
        """A valid config that is good without tuning: each knob at its default."""
        knobs = self.knobs()
        choices = [
            knob.values if knob.default is Knob.BEST else [knob.default] for knob in knobs.values()
        ]
        configs = [Config(zip(knobs, each, strict=True)) for each in itertools.product(*choices)]
        if len(configs) == 1:
            return configs[0]
        valid = (config for config in configs if not self.violation(config))
        # If none is valid, the catalog says what is wrong with the first.
        return max(valid, key=self.estimate, default=configs[0])

    def estimate(self, config: Config) -> Any:
        """How good a valid config should be, for the knobs whose default is `Knob.BEST`.

        It is a number, or a tuple of them. The highest wins, and of equals the first.
        """
        return 0

    def features(self, config: Config) -> Mapping[str, float]:
        """Numbers that help the cost model predict a config's speed."""
        return {}

    def loop_nest(self, config: Config) -> str:
        """A config's loops, as text for `tuner show`, where they differ from config to config."""
        return ""

    @abstractmethod
    def kernel(self, k: Builder, config: Config) -> None:
        """Write the kernel."""


class SharingTemplate(Template[OpType]):
    """A template whose kernel can read constants that were packed for another config."""

    @abstractmethod
    def packing(self, config: Config) -> Mapping[str, Any]:
        """See `Catalog.packing`."""

    @abstractmethod
    def packed_like(self, config: Config, packing: Mapping[str, Any]) -> Config:
        """See `Catalog.packed_like`."""
