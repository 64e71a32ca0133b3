"""A stored schedule as the service describes it to people."""

from typing import Any

from tuner.compiler.lookup import choose
from tuner.core.errors import TunerError
from tuner.core.target import ResolvedTarget
from tuner.db.browse import Listing
from tuner.log_protocol import Answer
from tuner.ops.workload import Workload
from tuner.schedule import Record
from tuner.server.context import Context
from tuner.templates.catalog import Catalog

_TEMPLATE_KNOB = {"template": "the family of kernels that the other knobs belong to"}


def describe_listing(listing: Listing) -> dict[str, Any]:
    """Return a schedule as `wire.KeyedRecord` has it."""
    return vars(listing.record) | {
        "key": listing.record.key,
        "names": listing.names,
        "created": listing.created and listing.created.isoformat(),
        "job": listing.job,
    }


def describe_schedule(listing: Listing, context: Context) -> dict[str, Any]:
    """Return a schedule as `wire.ScheduleDetails` has it."""
    record = listing.record
    jobs = [
        job | {"created": job["created"] and job["created"].isoformat()}
        for job in context.log.browser.jobs_with(record.key)
    ]
    target = ResolvedTarget(context.device(record.device), record.threads)
    return describe_listing(listing) | _knobs(record, target) | {"jobs": jobs}


def _knobs(record: Record, target: ResolvedTarget) -> dict[str, Any]:
    try:
        catalog = Catalog(Workload.from_dict(record.workload), target)
        default, schedule = catalog.default, choose(catalog, Answer(record))
    except TunerError as error:  # a plug-in's op, or a user's kernel, that is not loaded here
        note = f"the service cannot describe its knobs: {error}"
        return {"default_config": None, "meanings": _TEMPLATE_KNOB, "note": note}
    meanings = {
        name: knob.meaning
        for config in (default, record.config)
        for name, knob in catalog.knobs.get(config["template"], {}).items()
    }
    note = "" if schedule.source == "exact" else schedule.reason
    return {"default_config": default, "meanings": meanings | _TEMPLATE_KNOB, "note": note}
