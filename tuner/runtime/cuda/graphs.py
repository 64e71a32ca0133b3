"""CUDA graphs, which queue many launches for the cost of one."""

from collections.abc import Iterable
from ctypes import byref, c_size_t, c_uint64, c_void_p

from tuner.runtime.cuda.driver import call
from tuner.runtime.cuda.gpu import Gpu
from tuner.runtime.cuda.launches import PreparedLaunch


class CudaGraph:
    """A graph of launches in order, with their present arguments. The context must be current.

    It is built node by node. A capture would fail if another thread waited for the GPU meanwhile.
    """

    def __init__(self, gpu: Gpu, launches: Iterable[PreparedLaunch]) -> None:
        graph, last, ready = c_void_p(), c_void_p(), c_void_p()
        call("cuGraphCreate", byref(graph), 0)
        try:
            for launch in launches:
                after = (byref(last), c_size_t(1)) if last else (None, c_size_t(0))
                node, parameters = c_void_p(), launch.as_node()
                call("cuGraphAddKernelNode_v2", byref(node), graph, *after, byref(parameters))
                last = node
            call("cuGraphInstantiateWithFlags", byref(ready), graph, c_uint64(0))
        finally:
            call("cuGraphDestroy", graph)
        self._ready = ready
        gpu.when_dropped(self, lambda: call("cuGraphExecDestroy", ready))

    def __call__(self, stream: int) -> None:
        call("cuGraphLaunch", self._ready, c_void_p(stream))
