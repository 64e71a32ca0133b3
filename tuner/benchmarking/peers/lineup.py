"""Chooses the peers for a race, and sets them up. A library is imported only if it takes part."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from tuner.benchmarking.peers.common import Arrays, OnnxModel, UnsupportedError
from tuner.benchmarking.race import Runner
from tuner.core.errors import InputError, TunerError, suggest
from tuner.ops.workload import Workload

_LONGEST_REASON = 300
_PIP_ARGUMENTS = {"openvino": "--no-deps openvino"}  # which leaves its telemetry package out


class Peer(NamedTuple):
    title: str
    modules: tuple[str, ...]
    runs_models: bool


PEERS = {
    "onnxruntime": Peer("ONNX Runtime", ("onnxruntime", "onnx"), True),
    "openvino": Peer("OpenVINO", ("openvino", "onnx"), True),
    "onednn": Peer("oneDNN", ("torch",), False),
    "pytorch": Peer("PyTorch", ("torch",), False),
}


class Entrants(NamedTuple):
    runners: list[Runner]
    skipped: dict[str, str]  # the reason, for each peer that takes no part


class Lineup:
    """The peers that are named, which must all run; or if there are no names, any that can."""

    def __init__(self, names: str | Iterable[str] | None, for_model: bool) -> None:
        self._are_required = names is not None
        if names is None:
            names = [name for name, peer in PEERS.items() if peer.runs_models or not for_model]
        self._names = list(dict.fromkeys([names] if isinstance(names, str) else names))
        self._missing: dict[str, str] = {}
        for name in self._names:
            if name not in PEERS:
                raise InputError(f"unknown peer {name!r}; {suggest(name, PEERS)}")
            peer = PEERS[name]
            if for_model and not peer.runs_models:
                raise InputError(f"{peer.title} is a peer for workloads, and not for a model")
            if absent := next((module for module in peer.modules if not find_spec(module)), None):
                install = f"pip install {_PIP_ARGUMENTS.get(absent, absent)}"
                self._skip(name, f"{absent} is not installed; run `{install}`", self._missing)

    def for_model(
        self, model: OnnxModel | None, feed: Arrays, sizes: Mapping[str, int], threads: int
    ) -> Entrants:
        """Set up the peers for a model. `model` is None for a graph that has no ONNX form."""

        def set_up(name: str) -> Iterable[Runner]:
            if model is None:
                raise UnsupportedError("it needs an ONNX model, and this is a tuner.Graph")
            if name == "onnxruntime":
                from tuner.benchmarking.peers import onnx_runtime

                return onnx_runtime.for_model(model, feed, sizes, threads)
            from tuner.benchmarking.peers import open_vino

            return open_vino.for_model(model, feed, sizes, threads)

        return self._enter(set_up)

    def for_workload(
        self, workload: Workload, inputs: Arrays, threads: int, held: ExitStack
    ) -> Entrants:
        """PyTorch's settings are changed until `held` closes."""
        return self._enter(partial(_set_up_workload, workload, inputs, threads, held))

    def _enter(self, set_up: Callable[[str], Iterable[Runner]]) -> Entrants:
        entrants = Entrants([], dict(self._missing))
        for name in (name for name in self._names if name not in self._missing):
            try:
                runners = list(set_up(name))
                for runner in runners:
                    runner.call()
            except Exception as error:  # another library may fail in any way
                reason = " ".join(str(error).split())[:_LONGEST_REASON] or type(error).__name__
                self._skip(name, reason, entrants.skipped)
            else:
                entrants.runners.extend(runners)
        return entrants

    def _skip(self, name: str, reason: str, skipped: dict[str, str]) -> None:
        if self._are_required:
            raise TunerError(f"{PEERS[name].title} cannot run: {reason}") from None
        skipped[name] = reason


def _set_up_workload(
    workload: Workload, inputs: Arrays, threads: int, held: ExitStack, name: str
) -> Iterable[Runner]:
    if name == "onnxruntime":
        from tuner.benchmarking.peers import onnx_runtime

        return onnx_runtime.for_workload(workload, inputs, threads)
    if name == "openvino":
        from tuner.benchmarking.peers import open_vino

        return open_vino.for_workload(workload, inputs, threads)
    from tuner.benchmarking.peers import pytorch

    held.enter_context(pytorch.settings(threads))
    return (pytorch.one_dnn if name == "onednn" else pytorch.eager)(workload, inputs)
