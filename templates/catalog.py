"""Every kernel that the templates offer for one workload on one target."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from tuner.codegen.builder import Builder
from tuner.codegen.program import Program
from tuner.core.blame import describe_error, with_place
from tuner.core.errors import CompileError, ConfigError, TunerError, WorkloadError
from tuner.core.space import Config, Space, UnionSpace
from tuner.core.target import ResolvedTarget
from tuner.ops.user_kernel import not_generated
from tuner.ops.workload import Workload
from tuner.templates.knob import Knob
from tuner.templates.registry import find_templates
from tuner.templates.revisions import built_in_code
from tuner.templates.template import SharingTemplate, Template


class Catalog:
    """The union of the templates' spaces. A config names its template in the knob `template`.

    The templates are the registered ones, unless some are `offered`.
    """

    @classmethod
    def if_any(cls, workload: Workload, target: ResolvedTarget) -> "Catalog | None":
        """Return the catalog, or None if no template can compute the workload."""
        with suppress(WorkloadError):
            return cls(workload, target)
        return None

    def __init__(
        self,
        workload: Workload,
        target: ResolvedTarget,
        offered: Sequence[type[Template[Any]]] = (),
    ) -> None:
        self.workload = workload
        self.target = target
        self.offered = tuple(offered)
        kind = target.device.kind
        classes = offered or find_templates(workload.op, kind)
        candidates = (found(workload.fields, target) for found in classes)
        self.templates = {template.name: template for template in candidates if _applies(template)}
        self._defaults: dict[str, Config] = {}
        if all(template.needs_trial for template in self.templates.values()):
            problem = f"no {kind} template can compute {workload}"
            if workload.is_users_kernel:
                problem += (
                    f"; load the plug-in that declares it, with samples=, for a {kind} target"
                )
            raise WorkloadError("op", problem)

    @cached_property
    def knobs(self) -> Mapping[str, Mapping[str, Knob]]:
        """Each template's knobs, by the template's name."""
        return {name: template.knobs() for name, template in self.templates.items()}

    @cached_property
    def space(self) -> Space:
        parts = {
            name: _space(template, self.knobs[name]) for name, template in self.templates.items()
        }
        return UnionSpace("template", parts)

    @cached_property
    def default(self) -> Config:
        trusted = (template for template in self.templates.values() if not template.needs_trial)
        template = max(trusted, key=lambda template: template.preference())
        return self.default_of(template.name)

    @property
    def has_good_default(self) -> bool:
        """Whether the defaults were chosen to be fast. See `Template.has_good_default`."""
        return all(template.has_good_default for template in self.templates.values())

    def default_of(self, template: str) -> Config:
        if template not in self._defaults:
            space, own = self.space, self.templates[template]
            config = {"template": template, **own.default()}
            try:
                self._defaults[template] = self._valid(space.canonical(config))
            except ConfigError as error:
                problem = f"the default of template {template}: {error}"
                raise ConfigError(with_place(with_place(problem, own.default), own.knobs)) from None
        return self._defaults[template]

    def check(self, config: Mapping[str, Any]) -> Config:
        """The config in its canonical form, or a `ConfigError` that says what is wrong.

        It may lack a knob that says what its value was `formerly`.
        """
        return self._valid(self.space.canonical(self._with_former_values(config)))

    def restore(self, stored: Mapping[str, Any]) -> Config:
        """As `check`, for a config from a log or a lock file: it may lack any knob added since."""
        config = self._with_former_values(stored)
        if self._knobs_of(config).keys() - config.keys():
            config = {**self.default_of(config["template"]), **config}
        return self._valid(self.space.canonical(config))

    def carry_over(self, stored: Mapping[str, Any]) -> Config:
        """As `restore`, for a config of any version of its template: knobs may also have gone."""
        kept = {"template", *self._knobs_of(stored)}
        return self.restore({knob: value for knob, value in stored.items() if knob in kept})

    def is_exact(self, stored: Mapping[str, Any], version: int) -> bool:
        """Whether each knob of a stored config is still there, with the meaning that it had."""
        gone = stored.keys() - {"template", *self._knobs_of(stored)}
        return self.version(stored) == version and not gone

    def needs_trial(self, config: Mapping[str, Any]) -> bool:
        """Whether only a trial of this very workload and config may lead to its being served."""
        return self.templates[config["template"]].needs_trial

    @property
    def former_kernel(self) -> Config | None:
        """The only config that there was, if every choice has come with a knob added since."""
        (template, knobs), *others = self.knobs.items()
        if others or any(len(k.values) > 1 and not k.has_former_value for k in knobs.values()):
            return None
        return self.restore({"template": template})

    def _knobs_of(self, config: Mapping[str, Any]) -> Mapping[str, Knob]:
        """Return the knobs of a config's template, or none if it names no template here."""
        template = config.get("template") if isinstance(config, Mapping) else None
        return self.knobs.get(template, {}) if isinstance(template, str) else {}

    def _with_former_values(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        former = {
            name: knob.formerly
            for name, knob in self._knobs_of(config).items()
            if name not in config and knob.has_former_value
        }
        return {**config, **former} if former else config

    def _valid(self, config: Config) -> Config:
        if violation := self.templates[config.template].violation(config):
            raise ConfigError(f"the config is not valid: {violation}")
        return config

    def version(self, config: Mapping[str, Any]) -> int | None:
        """The present version of a config's template, if it still has one."""
        template = self.templates.get(config["template"])
        return template.version if template else None

    def built_in_code(self, config: Mapping[str, Any]) -> str | None:
        """The `code` that a trial of a config has today. None where only generating it can tell."""
        template = self.templates.get(config["template"])
        return built_in_code(template) if template else ""

    def packing(self, config: Config) -> Mapping[str, Any]:
        """The plain settings that decide how a config packs its constants.

        Kernels with equal settings have identical packers, and so can share what is packed. The
        settings are empty where the kernel packs nothing, or in a way that no other can follow.
        """
        template = self.templates[config.template]
        return template.packing(config) if isinstance(template, SharingTemplate) else {}

    def packed_like(self, config: Config, packing: Mapping[str, Any]) -> Config:
        """A config for `program` or `write` whose kernel reads another config's `packing`.

        It keeps every knob, and is not one to store or to `check`. Where the kernel cannot read
        that packing, or would be much slower for it, the config comes back unchanged.
        """
        template = self.templates[config.template]
        if isinstance(template, SharingTemplate):
            return template.packed_like(config, packing)
        return config

    def program(self, config: Config, shapes: Workload | None = None) -> Program:
        """A checked config's kernel. `shapes` is this workload with its batch left unknown."""
        template, op = self.templates[config.template], (shapes or self.workload).fields
        if self.workload.is_users_kernel:
            raise not_generated(op.name)
        if (
            shapes is not None
            and shapes.is_dynamic
            and not (template.any_size or template.any_shape)
        ):
            raise ConfigError(f'template {template.name} cannot take a size given as "?"')
        builder = Builder(op.input_types(), op.output_types())
        return (
            builder.finish() if (shapes or self.workload).is_empty else self.write(builder, config)
        )

    def write(self, builder: Builder, config: Config) -> Program:
        """A checked config's kernel, over the builder's own tensors."""
        template = self.templates[config.template]
        try:
            template.kernel(builder, config)
            return builder.finish()
        except Exception as error:
            raise _fault_of(template, error) from error


def _fault_of(template: Template[Any], error: Exception) -> CompileError:
    return CompileError(f"template {template.name} raised {describe_error(error)}")


def _applies(template: Template[Any]) -> bool:
    try:
        takes_formats = template.low_precision or not template.op.is_low_precision
        return template.op.dtype in template.dtypes and takes_formats and template.applies()
    except TunerError:
        raise
    except Exception as error:
        raise _fault_of(template, error) from error


def _space(template: Template[Any], knobs: Mapping[str, Knob]) -> Space:
    values = {name: knob.values for name, knob in knobs.items()}
    try:
        space = Space(values, lambda config: template.violation(config) is None, template.features)
        for name, knob in knobs.items():
            if knob.has_former_value and knob.formerly not in knob.values:
                raise ConfigError(f"{name} was formerly {knob.formerly!r}, a value that it lacks")
    except ConfigError as error:
        problem = f"template {template.name}: {error}"
        raise ConfigError(with_place(problem, template.knobs)) from None
    return space
