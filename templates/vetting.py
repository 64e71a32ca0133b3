"""Judges what is claimed of a trial that was measured elsewhere, before it may become a winner."""

from typing import NamedTuple

from tuner.core.device import Device
from tuner.core.errors import ConfigError, WorkloadError
from tuner.core.target import ResolvedTarget
from tuner.core.trial import Trial
from tuner.ops.workload import Workload
from tuner.schedule import Record
from tuner.templates.transfer import cached_catalog

# Each is well beyond any device, so that no real measurement is refused.
_HERTZ = 8e9
_FLOPS_A_LANE = 8  # in a cycle: four fused multiply-adds
_FLOPS_A_MULTIPROCESSOR = 16384  # in a cycle, with tensor cores
_SLOWEST_FLOPS = 1e6
_LONGEST_IDLING = 1000.0  # seconds of a call, beside its arithmetic


class Objection(NamedTuple):
    """A claim `is_false`, or else is about code that is not installed here."""

    field: str
    problem: str
    is_false: bool


def vet(claim: Trial | Record, device: Device) -> Objection | None:
    """Return an objection to a claimed outcome, if the templates here could not have given it.

    A claim about an op that is unknown here gets none.
    """
    try:
        workload = Workload.from_dict(claim.workload)
    except WorkloadError:
        return None
    target, template = ResolvedTarget(device, claim.threads), claim.config["template"]
    times = claim.samples if isinstance(claim, Trial) else [claim.latency]
    if times and min(times) < (least := _least_seconds(workload, target)):
        problem = f"no kernel takes {min(times):.3g} s; {device.name} needs over {least:.2g} s"
        return Objection("samples", problem, is_false=True)
    if times and max(times) > _LONGEST_IDLING + workload.fields.flops() / _SLOWEST_FLOPS:
        problem = f"no kernel of this size takes as long as {max(times):.3g} s"
        return Objection("samples", problem, is_false=True)
    # Only those who call a user's kernel know its knobs, and they check each config.
    if workload.is_users_kernel:
        return None
    try:
        catalog = cached_catalog(workload, target)
    except WorkloadError as error:
        return Objection("config", error.problem, is_false=False)
    if (version := catalog.version(claim.config)) is None:
        return Objection("config", f"there is no template {template} for it here", is_false=False)
    if version != claim.template_version:
        problem = f"{template} has version {version} here, not {claim.template_version}"
        return Objection("template_version", problem, is_false=False)
    if claim.latency is not None:
        try:
            catalog.restore(claim.config)
        except ConfigError as error:
            return Objection("config", str(error), is_false=True)
    return None


def _least_seconds(workload: Workload, target: ResolvedTarget) -> float:
    device = target.device
    if not device.has_threads:
        flops_a_cycle = device.cores * _FLOPS_A_MULTIPROCESSOR
    else:
        flops_a_cycle = target.threads * device.lanes * _FLOPS_A_LANE
    return max(workload.fields.least_flops() / flops_a_cycle, 1) / _HERTZ
