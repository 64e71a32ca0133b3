"""A CUDA kernel, compiled by NVRTC and launched through the driver."""

import ctypes
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tuner.codegen.artifact import Binary
from tuner.codegen.nvrtc import include_folders
from tuner.core.dtypes import UINT8
from tuner.core.errors import ArrayError, ConfigError, InputError
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget
from tuner.runtime.arguments import cuda_interface
from tuner.runtime.cuda.compiler import CudaCompiler
from tuner.runtime.cuda.driver import call as call_driver
from tuner.runtime.cuda.gpu import Gpu, gpu_for
from tuner.runtime.cuda.launches import Code
from tuner.runtime.cuda.streams import LEGACY_STREAM
from tuner.runtime.cuda.transfers import Transfers
from tuner.templates.knob import Knob
from tuner.user_code.arrays import GpuMemory, address, array_type, stand_in
from tuner.user_code.code import Call, Loaded, Named, arguments_for, ask, digest_of
from tuner.user_code.compiled import CompiledCode, scalar_dtype
from tuner.user_code.python_source import source_parts

Extents = int | Sequence[int] | Callable[..., int | Sequence[int]]
"""Up to three numbers, or a function that gives them from the config and the arguments."""

_NUMBER_TYPES = {
    "float": np.float32,
    "double": np.float64,
    "bool": np.bool_,
    **dict.fromkeys(["char", "signed char"], np.int8),
    "unsigned char": np.uint8,
    "short": np.int16,
    "unsigned short": np.uint16,
    "int": np.int32,
    "unsigned": np.uint32,
    **dict.fromkeys(["long", "long long"], np.int64),
    **dict.fromkeys(["unsigned long", "unsigned long long"], np.uint64),
}
_POINTER, _CONST = 100, 200
# A parameter's code is its place in that table, from 1, plus the marks of a pointer. The codes of
# all the parameters appear in the mangled name of an instance of `tuner_probe`.
_PROBE = f"""\
template <class tuner_type> struct tuner_code {{ enum {{ tuner_value = 0 }}; }};
#define TUNER_CODE(type, code) struct tuner_code<type> {{ enum {{ tuner_value = code }}; }};
{" ".join(f"template <> TUNER_CODE({name}, {n})" for n, name in enumerate(_NUMBER_TYPES, 1))}
template <class tuner_type>
TUNER_CODE(tuner_type *, {_POINTER} + tuner_code<tuner_type>::tuner_value % {_POINTER})
template <class tuner_type>
TUNER_CODE(const tuner_type *, {_CONST} + tuner_code<tuner_type>::tuner_value % {_POINTER})
template <int... tuner_each> struct tuner_codes {{}};
template <class... tuner_type> __device__
tuner_codes<tuner_code<tuner_type>::tuner_value...> tuner_parameters(void (*)(tuner_type...));
template <class tuner_type> __global__ void tuner_probe() {{}}
"""


class Launch(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int


class _Parameter(NamedTuple):
    dtype: np.dtype[Any] | None  # of the number, or of what it points to
    is_pointer: bool
    is_written: bool


@dataclass(frozen=True)
class _NamingCompiler(CudaCompiler):
    """A CUDA compiler that also gives the mangled names of some expressions."""

    expressions: tuple[str, ...] = ()

    def compile(self, source: str, flags: Sequence[str]) -> Binary:
        return self.nvrtc().compile(source, self.isa, flags, self.expressions)


class CudaFunction(CompiledCode):
    kind = "cuda"

    def __init__(
        self,
        path: Path,
        function: str,
        knobs: Mapping[str, Knob],
        flags: Sequence[str],
        geometry: Mapping[str, Extents],
    ) -> None:
        """`geometry` holds `grid`, `block` and `shared`."""
        super().__init__(path, function, knobs, flags)
        self._geometry = {k: tuple(v) if isinstance(v, list) else v for k, v in geometry.items()}
        self._geometry_parts = source_parts(tuple(self._geometry.items()))

    def digest(self) -> str:
        """A config that is launched in another way is another kernel."""
        return digest_of([super().digest(), *self._geometry_parts])

    def compiler_version(self, target: ResolvedTarget) -> str:
        return CudaCompiler(target.device.isa).nvrtc().version

    def violation(self, config: Config, named: Named, target: ResolvedTarget) -> str | None:
        block = self._geometry["block"]
        if callable(block):
            args, kwargs = arguments_for("block", block, named, 1)
            if any(value is None for value in (*args, *kwargs.values())):
                return None  # it is known only once there are samples
        return _oversize(self._extents("block", config, named), target)

    def build(self, config: Config, call: Call, target: ResolvedTarget) -> Binary:
        probe = f"tuner_probe<decltype(tuner_parameters({self.function}))>"
        compiler = _NamingCompiler(target.device.isa, (self.function, probe))
        # Naming the kernel here gives an error that is known to be the call's.
        ending = f"{_PROBE}template __global__ void {probe}();\n"
        flags = (*self.all_flags(config, target), *(f"-I{folder}" for folder in include_folders()))
        binary = self.compile(compiler, self.defining_lines(config), ending, flags)
        self._launch_for(binary, config, call)
        return binary

    def load(self, binary: Binary, config: Config, call: Call, target: ResolvedTarget) -> Loaded:
        launch = self._launch_for(binary, config, call)
        if problem := _oversize(launch.block, target):
            raise ConfigError(f"the config is not valid: {problem}")
        return LoadedKernel(gpu_for(target), binary, launch)

    def _launch_for(self, binary: Binary, config: Config, call: Call) -> Launch:
        """Raise `InputError` unless the kernel can be launched on these arguments."""
        named = self.name_arguments(call)
        self._check_arguments(_parameters(binary), named)
        stand_ins = stand_in(named)
        grid, block, shared = (self._extents(name, config, stand_ins) for name in Launch._fields)
        return Launch(grid, block, shared[0])

    def _extents(self, what: str, config: Config, named: Named) -> tuple[int, ...]:
        given: Any = self._geometry[what]
        if callable(given):
            given = ask(what, given, named, config)
        extents = list(given) if isinstance(given, list | tuple) else [given]
        are_whole = all(isinstance(n, numbers.Integral) and 0 <= int(n) < 2**31 for n in extents)
        if not are_whole or not 1 <= len(extents) <= 3:
            raise InputError(f"{what} must be one to three whole numbers, not {given!r}")
        return (*map(int, extents), 1, 1)[:3]

    def _check_arguments(self, parameters: Sequence[_Parameter], named: Named) -> None:
        if len(parameters) != len(named):
            counts = f"{len(parameters)} arguments, not {len(named)}"
            raise ArrayError(f"{self.function} takes {counts} ({self.place()})")
        for parameter, (name, value) in zip(parameters, named.items(), strict=True):
            if problem := _mismatch(parameter, value):
                raise ArrayError(f"{self.function} cannot take {name}: {problem} ({self.place()})")


class LoadedKernel(Loaded):
    def __init__(self, gpu: Gpu, binary: Binary, launch: Launch) -> None:
        self.gpu, self._launch, self._parameters = gpu, launch, _parameters(binary)
        self._code = _module(gpu, binary.image, binary.names[0], launch.shared)
        self._function = self._code.functions[binary.names[0]]

    def bind(self, call: Call) -> Callable[..., None]:
        """The arrays are on the GPU. The function takes a stream, in the current context."""
        values = []
        for parameter, value in zip(self._parameters, call.args, strict=True):
            if parameter.is_pointer:
                values.append(np.array(0 if value is None else address(value), np.uint64))
            else:
                values.append(np.array(value, parameter.dtype))
        table = (ctypes.c_void_p * len(values))(*map(address, values))
        grid, block, shared = self._launch

        def enqueue(stream: int = LEGACY_STREAM, held: object = values) -> None:
            if 0 not in grid:
                where = ctypes.c_void_p(stream)
                call_driver(
                    "cuLaunchKernel", self._function, *grid, *block, shared, where, table, None
                )

        return enqueue

    def run(self, call: Call) -> None:
        """Arrays on the host are copied to the GPU, and back unless their pointer is `const`."""
        with self.gpu.current():
            transfers, args = Transfers(self.gpu, None), list(call.args)
            copies: dict[tuple[int, int], Any] = {}  # an array that is passed twice has one
            written = {}
            for number, (parameter, value) in enumerate(zip(self._parameters, args, strict=True)):
                if not (found := array_type(value)):
                    continue
                span = start, count = address(value), len(found.reach)
                if found.is_on_gpu:
                    interface = {} if found.library == "torch" else cuda_interface("it", value)
                    stream = (interface or {}).get("stream")
                    memory = GpuMemory(start, (count,), np.uint8, stream=stream)
                    transfers.input(f"argument {number}", memory, UINT8)
                    continue
                host = np.asarray((ctypes.c_uint8 * count).from_address(start))
                if span not in copies:
                    copies[span] = transfers.readable(host, keep=True)
                args[number] = copies[span]
                if parameter.is_written and not found.is_read_only:
                    written[span] = host
            _refuse_overlaps(written, copies)
            self.bind(Call(tuple(args), {}))(transfers.stream)
            transfers.has_run = True
            for span, host in written.items():
                transfers.download(host, copies[span].address)
            transfers.end()


@lru_cache(maxsize=64)
def _module(gpu: Gpu, image: bytes, name: str, shared: int) -> Code:
    code = Code(gpu, image, [name])
    if shared:
        with gpu.current():
            code.allow_shared(name, shared)
    return code


def _parameters(binary: Binary) -> list[_Parameter]:
    dtypes = [None, *map(np.dtype, _NUMBER_TYPES.values())]
    return [
        _Parameter(dtypes[code % _POINTER], code >= _POINTER, _POINTER <= code < _CONST)
        for code in map(int, re.findall(r"Li(\d+)E", binary.names[1]))
    ]


def _mismatch(parameter: _Parameter, value: Any) -> str | None:
    found, wanted = array_type(value), parameter.dtype
    if not parameter.is_pointer:
        if wanted is None:
            return "its parameter is neither a number nor a pointer"
        if (given := scalar_dtype(value)) is None or (given.kind == "f" and wanted.kind != "f"):
            return f"it must be a number of type {wanted}"
        fits = wanted.kind in "fb" or np.iinfo(wanted).min <= int(value) <= np.iinfo(wanted).max
        return None if fits else f"it does not fit in {wanted}"
    if not found:
        return None if value is None else "it must be an array"
    if wanted is None or wanted.itemsize == 1 or found.dtype.kind == "V":
        return None
    is_float = found.dtype.kind == "f" and found.dtype.itemsize > 2  # a half may be an integer
    is_alike = found.dtype.itemsize == wanted.itemsize and is_float == (wanted.kind == "f")
    return None if is_alike else f"it must be {wanted}, not {found.dtype}"


def _oversize(block: tuple[int, ...], target: ResolvedTarget) -> str | None:
    assert target.device.gpu
    threads, most = block[0] * block[1] * block[2], target.device.gpu.block_threads
    return None if 1 <= threads <= most else f"a block has 1 to {most} threads, not {threads}"


def _refuse_overlaps(written: Mapping[tuple[int, int], Any], copies: Mapping[Any, Any]) -> None:
    for start, count in written:
        for other, length in copies:
            if (
                (other, length) != (start, count)
                and other < start + count
                and start < other + length
            ):
                raise ArrayError("arrays on the host that overlap cannot be copied to a GPU")
