"""Writes a config's macros as a C header, for a build with no Python."""

import shlex
from pathlib import Path

from tuner.core.errors import InputError, printable
from tuner.ops.workload import spell
from tuner.schedule import Schedule
from tuner.templates.catalog import Catalog
from tuner.text_files import writing
from tuner.user_code.compiled import CompiledCode
from tuner.user_code.template import user_template, users_config


def write_header(path: str, catalog: Catalog, schedule: Schedule) -> None:
    template = user_template(catalog)
    if not template or not isinstance(code := template.declaration.code, CompiledCode):
        raise InputError(f"{catalog.workload} is no kernel in C, C++ or CUDA, so it has no header")
    if Path(path).resolve() in code.source.texts:
        advice = "write it under another name, and give that to the compiler with -include"
        raise InputError(f"{path} is part of the kernel's own source; {advice}")
    config, guard = users_config(schedule.config), f"TUNER_{template.declaration.name.upper()}_H"
    notes = {
        "workload": spell(catalog.workload.identity()),
        "target": str(catalog.target),
        "source": f"{schedule.source}: {schedule.reason}",
        "flags": shlex.join(code.all_flags(config, catalog.target)),
    }
    comment = [f" * {name}: {_inert(text)}".rstrip() for name, text in notes.items()]
    opening = f"/* Written by tuner. Include it before {_inert(code.path.name)}."
    body = [f"#ifndef {guard}", f"#define {guard}", *code.defining_lines(config), "#endif"]
    with writing(path) as file:
        file.write("\n".join([opening, *comment, " */", *body, ""]))


def _inert(text: str) -> str:
    """Return text that cannot end a comment, or begin another."""
    return printable(text).replace("*/", "* /").replace("/*", "/ *")
