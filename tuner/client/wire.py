"""The JSON that the service takes and gives. Requests refuse unknown fields; answers may grow."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    computed_field,
)

from tuner.core.job import JobState
from tuner.core.space import Config
from tuner.core.trial import Cold
from tuner.formats import (
    MAX_LABEL,
    Count,
    DeviceModel,
    Identifier,
    Knobs,
    Limit,
    Name,
    Text,
    Threads,
    TrialModel,
    Word,
)
from tuner.schedule import Record

MAX_WORKLOADS = 1000  # in one request
MAX_TRIALS = 100_000  # for one workload
MAX_SECONDS = 7 * 24 * 3600
MAX_BODY_BYTES = 1 << 20
_BATCH_BYTES = MAX_BODY_BYTES - 4096  # leaves room for the rest of a request


def batches(workloads: Sequence[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Runs of workloads that one request can carry. Each typical size counts as one."""
    batch: list[dict[str, Any]] = []
    count = size = 0
    for workload in workloads:
        own_count, own_size = len(workload.get("sizes", [1])), len(json.dumps(workload)) + 2
        if batch and (count + own_count > MAX_WORKLOADS or size + own_size > _BATCH_BYTES):
            yield batch
            batch, count, size = [], 0, 0
        batch.append(workload)
        count, size = count + own_count, size + own_size
    if batch:
        yield batch


Workloads = Annotated[
    list[dict[str, Any]],
    Field(
        min_length=1,
        max_length=MAX_WORKLOADS,
        examples=[[{"op": "dense", "m": 8, "n": 64, "k": 64}]],
    ),
]


Label = Annotated[Word, AfterValidator(lambda text: text[:MAX_LABEL])]  # escapes may lengthen it
Shapes = dict[Text, list[Count]]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class NamedDevice(DeviceModel):
    name: str


class WorkerModel(BaseModel):
    name: Text
    device: DeviceModel
    cores: Limit
    templates: dict[Text, int]
    trials: int | None = Field(description="Measured since it started, if it counts them.")
    busy: bool

    @computed_field  # type: ignore[prop-decorator]
    @cached_property
    def device_name(self) -> str:
        return self.device.to_device().name


class RecordModel(BaseModel):
    workload: dict[str, Any]
    device: str
    threads: int
    config: Knobs
    latency: float
    default_latency: float | None
    trial: str
    template_version: int
    settled: bool

    def to_record(self) -> Record:
        fields = self.model_dump(include=RecordModel.model_fields.keys() - {"config"})
        return Record(**fields, config=Config(self.config))


class TrialsRequest(Request):
    device: DeviceModel | None = Field(None, description="Needed if the log does not know it.")
    trials: Annotated[list[TrialModel], Field(max_length=MAX_WORKLOADS)]
    default: Identifier | None = Field(
        None, description="If the trials are one final round: the id of the default config's."
    )


class InvalidateRequest(Request):
    job: Identifier | None = None
    worker: Text | None = Field(None, description="A worker's name, or its host's.")


class Targeted(Request):
    target: Name = Field(
        "cpu", description="A device's name; or cpu or cuda, if there is only one."
    )
    threads: Threads | None = None


class TargetedRequest(Targeted):
    workloads: Workloads


class LookupRequest(TargetedRequest):
    device: DeviceModel | None = Field(None, description="The target, if the log may not know it.")


class Call(Request):
    """One call of a model, at typical sizes."""

    shapes: Shapes = Field(description="Of the model's inputs.")
    uses: list[Count] = Field(description="How often it runs each of the job's workloads.")


class ModelSummary(Request):
    """What a job keeps of a model: enough for its estimated time and its lock file."""

    file: Word = "model.onnx"
    calls: Annotated[list[Call], Field(max_length=MAX_WORKLOADS)]
    sizes: list[Limit] = []
    shapes: Shapes = {}
    fallback: Name | None = None
    weights: Name | None = None
    tf32: bool = False


class JobSettings(Targeted):
    """All of a job but its workloads."""

    name: Label = ""
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    time_limit: Annotated[float, Field(gt=0, le=MAX_SECONDS)] | None = None
    priority: Annotated[int, Field(ge=-1000, le=1000, description="Higher runs first.")] = 0
    strategy: Name = "xgboost"
    seed: Count = 0
    cold_cache: Cold = False
    remeasure: bool = False


class JobRequest(JobSettings, TargetedRequest):
    uses: list[Limit] | None = Field(
        None, description="How often each workload is used. By default, as often as it is listed."
    )
    model: ModelSummary | None = Field(None, description="As `tuner workloads --json` gives it.")


class ScheduleModel(BaseModel):
    workload: dict[str, Any]
    device: str
    threads: int
    config: Knobs
    latency: float | None
    source: str
    reason: str
    trial: str | None
    record: RecordModel | None = Field(description="As stored, for clients with other templates.")
    origin: RecordModel | None = Field(None, description="Of a transferred config.")
    nearest: list[RecordModel] = Field([], description="Where there is no record: the likest.")
    warning: str = Field("", description="What is wrong with the log's row for this workload.")


class Schedules(BaseModel):
    schedules: list[ScheduleModel]


class ResultModel(BaseModel):
    workload: dict[str, Any]
    uses: int = 1
    state: str
    config: Knobs | None
    latency: float | None
    default_latency: float | None
    speedup: float | None
    trials: int
    failures: dict[str, int]
    seconds: float
    curve: list[tuple[int, float]] = Field(
        description="Each new best, as trials so far and latency. It ends at `latency`."
    )
    trial: str | None = Field(None, description="The one that measured `config`.")
    template_version: int | None = None
    key: str = Field("", description="Of its schedule.")
    provisional: bool = Field(False, description="No final round has confirmed its times yet.")
    note: str = Field("", description="What is unusual about how it ended.")


class ProgressModel(BaseModel):
    trials: int
    total: int | None
    seconds: float
    failures: dict[str, int]
    workloads: int = 0


class CallTime(BaseModel):
    shapes: dict[str, list[int]]
    untuned: float | None
    tuned: float | None


class Estimate(BaseModel):
    """Seconds in the job's workloads, each counted as often as it is used.

    A time is null until all its workloads have one.
    """

    untuned: float | None = Field(description="For a model, at its first typical sizes.")
    tuned: float | None
    provisional: bool
    times: list[CallTime] = Field(description="For a model, at each of its typical sizes.")


class JobModel(BaseModel):
    id: str
    name: str = ""
    state: JobState
    message: str
    device: str
    threads: int
    trials: int | None
    time_limit: float | None
    priority: int
    created: datetime
    progress: ProgressModel
    results: list[ResultModel]
    cold_cache: Cold = False
    model: dict[str, Any] | None = Field(None, description="As it was submitted.")
    estimate: Estimate | None = None
    lock_name: str = Field("", description="What to call its lock file.")
    build_command: str | None = Field(None, description="Builds a model from the job's lock file.")


class MissModel(BaseModel):
    workload: dict[str, Any]
    device: str
    threads: int
    asked: int
    last_asked: datetime


class Paged(BaseModel):
    next: int | None = Field(None, description="The `cursor` of the next page, if there is one.")


class Jobs(Paged):
    jobs: list[JobModel]


class Trials(Paged):
    trials: list[TrialModel]


class KeyedRecord(RecordModel):
    key: str
    names: list[str] = Field([], description="What jobs have called its workload.")
    created: datetime | None = Field(None, description="When the winning trial was measured.")
    job: str | None = Field(None, description="The service's job that the winning trial is from.")


class Records(Paged):
    schedules: list[KeyedRecord]
    total: int | None = Field(None, description="How many match, on all pages.")


class JobLink(BaseModel):
    id: str
    name: str
    created: datetime | None


class ScheduleDetails(KeyedRecord):
    default_config: Knobs | None = Field(description="Null if the service lacks its templates.")
    meanings: dict[str, str] = Field(description="Of the knobs of both configs.")
    note: str = Field(description="Why a build would not use it as it is stored, if so.")
    jobs: list[JobLink] = Field(description="The latest that asked for its workload.")


class OpModel(BaseModel):
    name: str
    example: dict[str, Any] = Field(description="A workload. A plug-in's has nulls to fill in.")


class Ops(BaseModel):
    ops: list[OpModel]
    tuned: list[str] = Field(description="The ops that the log has schedules for.")


class KnobModel(BaseModel):
    name: str
    importance: float = Field(description="Its share of what the knobs explain.")
    best: bool | int | float | str | None = Field(description="Its value in the stored winner.")


class InsightModel(BaseModel):
    knobs: list[KnobModel]
    times: list[tuple[float, float]] = Field(
        description="Predicted and measured seconds, each by a model that did not see that trial."
    )
    correlation: float | None = Field(description="Of their ranks.")
    warning: str = Field("", description="Why the model is too weak to trust, if it is.")


class Misses(Paged):
    misses: list[MissModel]


class Devices(BaseModel):
    devices: list[NamedDevice]


class Workers(BaseModel):
    workers: list[WorkerModel]


class Problem(BaseModel):
    detail: str
    field: str | None = None


class Accepted(BaseModel):
    accepted: int


class TrialsAccepted(Accepted):
    warnings: list[str] = Field([], description="Why some of them will not count.")
