"""Brings a workload's op and templates to this machine's own measuring process.

Never use it across a network: loading them runs their code.
"""

import base64
import dataclasses
import json
import pickle
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tuner.core.errors import InputError
from tuner.ops.registry import register_op
from tuner.templates.catalog import Catalog
from tuner.templates.template import Template
from tuner.user_code.pickling import dumps


@lru_cache(maxsize=256)
def describe_catalog(catalog: Catalog) -> str:
    """Return all that another process needs to make the same catalog."""
    target = dataclasses.asdict(catalog.target)
    return json.dumps([catalog.workload.identity(), target, _dump_definitions(catalog)])


def _dump_definitions(catalog: Catalog) -> str:
    """Pickle a catalog's op and templates: by name if they can be imported, else by value."""
    workload = catalog.workload
    op = None if workload.is_users_kernel else type(workload.fields)  # every process can make those
    definitions = op, list(map(type, catalog.templates.values()))
    dumped = dump_for_child(definitions, f"the op {workload.op} and its templates")
    return base64.b64encode(dumped).decode()


def dump_for_child(value: object, what: str) -> bytes:
    try:
        return dumps(value)
    except Exception as error:  # a user's code may refer to anything
        raise InputError(
            f"the measuring process cannot be given {what} ({error}); define them in a module of "
            "their own"
        ) from None


def load_definitions(dumped: str) -> list[type[Template[Any]]]:
    """Register the op, unless importing it or an earlier workload has. Return the templates."""
    op, templates = pickle.loads(base64.b64decode(dumped))
    with suppress(InputError):
        if op:
            register_op(op)
    return list(templates)
