"""Turns a config into machine code, in a form that can pass from one process to another."""

import base64
import json
import pickle
import zlib
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from tuner.codegen.artifact import Artifact, Binary
from tuner.core.device import Device
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget
from tuner.measure.definitions import load_definitions
from tuner.measure.fingerprints import fingerprint_of
from tuner.ops.workload import Workload
from tuner.runtime.backends import backend_of
from tuner.runtime.compilation import compile
from tuner.templates.catalog import Catalog
from tuner.user_code.template import UserTemplate, user_template, users_config


@lru_cache(maxsize=256)
def catalog_from(description: str) -> Catalog:
    """Rebuild the catalog that `definitions.describe_catalog` described."""
    workload, target, definitions = json.loads(description)
    templates = load_definitions(definitions)
    resolved = ResolvedTarget(Device.from_dict(target.pop("device")), **target)
    return Catalog(Workload.from_dict(workload), resolved, templates)


def fingerprint(catalog: Catalog, config: dict[str, Any]) -> str:
    if template := user_template(catalog):
        return template.fingerprint(catalog.check(config))
    return _generate(catalog, config)[0]


def _generate(catalog: Catalog, config: dict[str, Any]) -> tuple[str, Artifact]:
    """Return the fingerprint of a config's code, and the code."""
    program, target = catalog.program(catalog.check(config)), catalog.target
    artifact = backend_of(target.device).artifact(program, target)
    packers = (packer.source for packer in artifact.packers.values())
    return fingerprint_of("".join([artifact.source, *artifact.flags, *packers])), artifact


def build(catalog: Catalog, config: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return the fields of a `Build`. Code whose fingerprint is `known` is not compiled."""
    if template := user_template(catalog):
        return _build_users(template, catalog.check(config))
    code, artifact = _generate(catalog, config)
    if code in known:
        return {"code": code}
    binary, target = compile(artifact), catalog.target
    report = backend_of(target.device).report(artifact, binary, target)
    return {"code": code, "kernel": _pack(artifact, binary), "report": report}


def _build_users(template: UserTemplate, config: Config) -> dict[str, Any]:
    code, own = template.declaration.code, users_config(config)
    binary, report = Binary(b""), {}
    if code.is_compiled:
        try:
            binary = code.build(own, template.plain_call, template.target)
        finally:
            template.check_source()  # the compiler reads the files as they are now
        report = {"compile_seconds": binary.seconds}
        report |= binary.reports.get(binary.names[0], {}) if binary.names else {}
    return {"code": template.fingerprint(config), "kernel": _pack(own, binary), "report": report}


def _pack(source: Artifact | Config, binary: Binary) -> str:
    return base64.b64encode(zlib.compress(pickle.dumps((source, binary)), level=1)).decode()


def unpack(kernel: str) -> tuple[Any, Binary]:
    """Read a `Build.kernel`: an artifact, or the config of a user's kernel, and its binary.

    It runs code, so it is only for one of this machine's own builds.
    """
    source, binary = pickle.loads(zlib.decompress(base64.b64decode(kernel)))
    return source, binary
