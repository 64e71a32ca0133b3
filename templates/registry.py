"""The templates that workloads are tuned with."""

from typing import Any, TypeVar

from tuner.core.blame import note_plugin
from tuner.core.errors import InputError
from tuner.core.plugins import load_installed_plugins
from tuner.templates.built_in import BUILT_IN
from tuner.templates.template import Template

TemplateClass = TypeVar("TemplateClass", bound=type[Template[Any]])

_templates: dict[str, type[Template[Any]]] = {template.name: template for template in BUILT_IN}


def register_template(template: TemplateClass) -> TemplateClass:
    """Add a `Template` subclass to the space of its `ops`. Works as a class decorator."""
    if not isinstance(getattr(template, "name", None), str):
        raise InputError(f"{template.__name__} needs a class attribute `name`")
    if not isinstance(getattr(template, "ops", None), list | tuple):
        raise InputError(f"{template.__name__} needs a class attribute `ops`, a list of names")
    if template.name in _templates:
        raise InputError(f"a template named {template.name!r} is already registered")
    note_plugin(template.__module__)
    _templates[template.name] = template
    return template


def replace_template(template: type[Template[Any]]) -> None:
    """As `register_template`, in place of any that has its name."""
    _templates.pop(template.name, None)
    register_template(template)


def find_templates(op: str, kind: str) -> list[type[Template[Any]]]:
    load_installed_plugins()
    return [found for found in _templates.values() if found.kind == kind and found.takes_op(op)]


def template_versions(kind: str) -> dict[str, int]:
    load_installed_plugins()
    return {name: found.version for name, found in _templates.items() if found.kind == kind}
