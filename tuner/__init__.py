"""Autotuned kernels: `tune` searches, `best` looks a schedule up, `build` and `compile` use it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tuner.core import own_source as _own_source  # noqa: F401 - notes the time of this import
from tuner.core.forks import delaying_forks as _delaying_forks
from tuner.core.version import __version__ as __version__

if TYPE_CHECKING:
    from tuner.benchmarking.bench import bench as bench
    from tuner.benchmarking.result import Benchmark as Benchmark
    from tuner.codegen.builder import Builder as Builder
    from tuner.compiler.build import build as build
    from tuner.compiler.compile import compile as compile
    from tuner.compiler.export.library import export as export
    from tuner.compiler.extract import workloads as workloads
    from tuner.compiler.from_torch.report import torch_report as torch_report
    from tuner.compiler.graph import Graph as Graph
    from tuner.compiler.last_round.results import ModelResults as ModelResults
    from tuner.compiler.lookup import best as best
    from tuner.compiler.model import Model as Model
    from tuner.compiler.tune import tune as tune
    from tuner.compiler.user_kernels.declaring import autotune as autotune
    from tuner.compiler.user_kernels.declaring import from_source as from_source
    from tuner.compiler.user_kernels.kernel import UserKernel as UserKernel
    from tuner.core.device import Device as Device
    from tuner.core.dims import Dim as Dim
    from tuner.core.errors import ArrayError as ArrayError
    from tuner.core.errors import CompileError as CompileError
    from tuner.core.errors import ConfigError as ConfigError
    from tuner.core.errors import DeviceError as DeviceError
    from tuner.core.errors import InputError as InputError
    from tuner.core.errors import LogError as LogError
    from tuner.core.errors import ModelError as ModelError
    from tuner.core.errors import NoScheduleError as NoScheduleError
    from tuner.core.errors import ServiceDownError as ServiceDownError
    from tuner.core.errors import TargetError as TargetError
    from tuner.core.errors import TunerError as TunerError
    from tuner.core.errors import TunerWarning as TunerWarning
    from tuner.core.errors import TuningError as TuningError
    from tuner.core.errors import WorkloadError as WorkloadError
    from tuner.core.op import Op as Op
    from tuner.core.plugins import load_plugin as load_plugin
    from tuner.core.space import Config as Config
    from tuner.core.space import Space as Space
    from tuner.core.target import Target as Target
    from tuner.core.tensor_type import TensorType as TensorType
    from tuner.core.trial import Trial as Trial
    from tuner.db.log import Log as Log
    from tuner.files.log_export import export_log as export_log
    from tuner.files.log_export import import_log as import_log
    from tuner.files.workload_list import read_workloads as read_workloads
    from tuner.ops.registry import register_op as register_op
    from tuner.ops.workload import Workload as Workload
    from tuner.runtime.devices import devices as devices
    from tuner.runtime.kernel import Kernel as Kernel
    from tuner.schedule import Schedule as Schedule
    from tuner.search.result import Result as Result
    from tuner.search.search import Search as Search
    from tuner.templates.knob import Knob as Knob
    from tuner.templates.registry import register_template as register_template
    from tuner.templates.template import Template as Template

# Names load on first use, so that a look-up never pays for XGBoost, nor `--help` for NumPy.
_EXPORTS = {
    "benchmarking.bench": "bench",
    "benchmarking.result": "Benchmark",
    "codegen.builder": "Builder",
    "compiler.build": "build",
    "compiler.compile": "compile",
    "compiler.export.library": "export",
    "compiler.from_torch.report": "torch_report",
    "compiler.extract": "workloads",
    "compiler.graph": "Graph",
    "compiler.last_round.results": "ModelResults",
    "compiler.lookup": "best",
    "compiler.model": "Model",
    "compiler.tune": "tune",
    "compiler.user_kernels.declaring": "autotune from_source",
    "compiler.user_kernels.kernel": "UserKernel",
    "core.device": "Device",
    "core.errors": "ArrayError CompileError ConfigError DeviceError InputError LogError "
    "NoScheduleError ServiceDownError TargetError TunerError TunerWarning TuningError "
    "ModelError WorkloadError",
    "core.op": "Op",
    "core.plugins": "load_plugin",
    "core.dims": "Dim",
    "core.tensor_type": "TensorType",
    "ops.registry": "register_op",
    "schedule": "Schedule",
    "core.space": "Config Space",
    "core.target": "Target",
    "core.trial": "Trial",
    "ops.workload": "Workload",
    "db.log": "Log",
    "files.log_export": "export_log import_log",
    "files.workload_list": "read_workloads",
    "runtime.devices": "devices",
    "runtime.kernel": "Kernel",
    "search.result": "Result",
    "search.search": "Search",
    "templates.registry": "register_template",
    "templates.knob": "Knob",
    "templates.template": "Template",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    @_delaying_forks()
    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tuner' has no attribute {name!r}")
        if _HOMES[name] != "core.errors":
            import_module("tuner.core.system").require_supported_system()
        value = globals()[name] = getattr(import_module(f"tuner.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
