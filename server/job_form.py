"""A job as a form, whose fields are all text but for a model or a workload file."""

from collections import Counter
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import FormData, UploadFile

from tuner.client import wire
from tuner.core.durations import parse_duration
from tuner.core.errors import InputError
from tuner.files.values import parse_typical
from tuner.files.workload_list import parse_workloads
from tuner.formats import MAX_LABEL, Name, storable
from tuner.server.context import Context
from tuner.server.problems import RefusalError, first_refusal
from tuner.server.submission import job_target
from tuner.server.uploads import read_model

Checked = TypeVar("Checked", bound=BaseModel)

_FILES = ("model", "workloads")
_FOR_A_MODEL = {"sizes", "shape", "fallback", "weights", "tf32"}


class JobForm(wire.JobSettings):
    """Give either `model` or `workloads`."""

    sizes: str | None = Field(None, description="A model's typical batches, as in `1,16`.")
    shape: list[str] = Field([], description="An input's typical shape, as in `x=1,3,224,224`.")
    fallback: Name | None = None
    weights: Name | None = None
    tf32: bool = False


def form_schema() -> dict[str, Any]:
    """Return the form's OpenAPI description."""
    schema, file = JobForm.model_json_schema(), {"type": "string", "format": "binary"}
    schema["properties"] |= {
        "model": file | {"description": "An ONNX file."},
        "workloads": file | {"description": "A workload file, or its text."},
    }
    return schema


def read_form(form: FormData, context: Context) -> wire.JobRequest:
    """Return the request that a form stands for. With a model, this takes seconds."""
    fields = _checked(JobForm, _text_fields(form))
    given = {name: value for name in _FILES if (value := _only(form, name))}
    if len(given) != 1:
        raise RefusalError("model", "give either a model or workloads")
    settings = fields.model_dump(exclude_unset=True, exclude=_FOR_A_MODEL)
    if "model" in given:
        return _checked(wire.JobRequest, _model_job(given["model"], fields, context) | settings)
    for name in sorted(fields.model_fields_set & _FOR_A_MODEL):
        raise RefusalError(name, "is for a model")
    return _checked(wire.JobRequest, _listed_job(given["workloads"]) | settings)


def _checked(kind: type[Checked], fields: dict[str, Any]) -> Checked:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise first_refusal(error.errors()) from None


def _only(form: FormData, name: str) -> UploadFile | str | None:
    """Return a field's one value. A browser sends an empty one for what was left blank."""
    values = [
        value
        for value in form.getlist(name)
        if (value.strip() if isinstance(value, str) else value.filename or value.size)
    ]
    if len(values) > 1:
        raise RefusalError(name, "is given twice")
    return values[0] if values else None


def _text_fields(form: FormData) -> dict[str, Any]:
    for name, given in form.multi_items():
        if isinstance(given, UploadFile) and name not in _FILES:
            raise RefusalError(name, "cannot be a file; a model's field is `model`")
    fields: dict[str, Any] = {
        name: str(value).strip()
        for name in form.keys() - {*_FILES, "shape"}
        if (value := _only(form, name))
    }
    if shapes := [line for text in form.getlist("shape") for line in str(text).splitlines()]:
        fields["shape"] = [line.strip() for line in shapes if line.strip()]
    try:
        if "time_limit" in fields:
            fields["time_limit"] = parse_duration("it", fields["time_limit"])
    except InputError as error:
        raise RefusalError("time_limit", error) from None
    return fields


def _file_name(file: UploadFile, otherwise: str) -> str:
    return storable((file.filename or "").rpartition("/")[2])[-MAX_LABEL:] or otherwise


def _model_job(model: UploadFile | str, fields: JobForm, context: Context) -> dict[str, Any]:
    if isinstance(model, str):
        raise RefusalError("model", "must be a file, as in `curl -F model=@net.onnx`")
    if (model.size or 0) > context.settings.model_bytes:
        raise too_large(context)
    target = job_target(fields, context)
    try:
        typical = parse_typical(fields.sizes, fields.shape, fields.fallback, fields.weights)
    except InputError as error:
        raise RefusalError("shape" if fields.shape else "sizes", error) from None
    name, options = _file_name(model, "model.onnx"), typical | {"tf32": fields.tf32}
    return read_model(model.file, name, target, options, context.settings)


def too_large(context: Context) -> RefusalError:
    limit = f"is over {context.settings.model_bytes >> 20} MiB"
    return RefusalError("model", f"{limit}; use `tuner tune MODEL --server URL`", 413)


def _listed_job(workloads: UploadFile | str) -> dict[str, Any]:
    if isinstance(workloads, str):
        name, content = "", workloads.encode(errors="replace")
    else:
        name, content = _file_name(workloads, ""), workloads.file.read(wire.MAX_BODY_BYTES + 1)
    if len(content) > wire.MAX_BODY_BYTES:
        raise RefusalError("workloads", f"is over {wire.MAX_BODY_BYTES} bytes", 413)
    with suppress(ValidationError):  # a whole job, as `tuner workloads --json` prints it
        whole = wire.JobRequest.model_validate_json(content).model_dump(exclude_unset=True)
        if whole.keys() - {"workloads", "uses", "name"}:
            return whole
    try:
        listed = parse_workloads(name or "the text", content)
    except InputError as error:
        raise RefusalError("workloads", error) from None
    uses = Counter((workload, workload.name) for workload in listed)
    if len(uses) > wire.MAX_WORKLOADS:  # layers of one shape then go by the first one's name
        uses = Counter((workload, None) for workload in listed)
    if len(uses) > wire.MAX_WORKLOADS:
        raise RefusalError("workloads", f"are over {wire.MAX_WORKLOADS} different ones; split them")
    described = [workload.to_dict() for workload, _ in uses]
    return {"name": name, "workloads": described, "uses": list(uses.values())}
