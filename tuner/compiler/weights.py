"""A model's constants. Each is held once: as it came, or in the form that its kernels read."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from tuner.codegen.signature import PackerSignature
from tuner.compiler.graph import Graph
from tuner.compiler.nodes import Node, Value
from tuner.core.op import Array
from tuner.runtime.cpu.memory import (
    ALIGNMENT,
    address_of,
    aligned_copy,
    aligned_empty,
    return_free_memory,
)
from tuner.runtime.cpu.module import CpuModule
from tuner.runtime.module import Module

Packing = Mapping[str, Any]
"""How a kernel lays its weight out; see `Catalog.packing`."""

DeviceArray = TypeVar("DeviceArray")


@dataclass(frozen=True, eq=False)
class PackedWeight:
    array: Any  # on the device
    packing: Packing


class PackedWeights:
    """Lets kernels share packed weights, within a model or among several on one device.

    A weight is known by a hash of its contents, so one that has changed is another. Each packed
    form lives only as long as a kernel reads it.
    """

    def __init__(self) -> None:
        self.by_packer: WeakValueDictionary[tuple[bytes, str], PackedWeight] = WeakValueDictionary()
        self.first: WeakValueDictionary[bytes, PackedWeight] = WeakValueDictionary()


class Weights(ABC, Generic[DeviceArray]):
    """Takes the data out of a graph's constants, so that it can be freed once it is packed."""

    def __init__(self, graph: Graph, shared: PackedWeights) -> None:
        self._shared = shared
        self._arrays: dict[Value, Array] = {}
        self._hashes: dict[Value, bytes] = {}
        stand_ins: dict[Value, Value] = {}

        def without_data(value: Value) -> Value:
            if value.data is None:
                return value
            stand_in = stand_ins.setdefault(value, Value(value.name, value.type))
            self._arrays[stand_in] = value.data
            return stand_in

        graph.nodes = [replace(n, inputs=tuple(map(without_data, n.inputs))) for n in graph.nodes]
        graph.outputs = [*map(without_data, graph.outputs)]
        used = [*graph.outputs, *(value for node in graph.nodes for value in {*node.inputs})]
        self._readers = Counter(used)
        self.values = frozenset(self._arrays)

    def original(self, value: Value) -> Array:
        return self._arrays[value]

    @abstractmethod
    def plain(self, value: Value) -> DeviceArray:
        """Return a constant unpacked, for a kernel that reads it as it is."""

    @abstractmethod
    def _pack(self, module: Any, packer: PackerSignature, source: Array) -> DeviceArray: ...

    def packing_of(self, node: Node) -> Packing:
        """How some kernel has already packed this node's weight, if any has."""
        constants = (value for value in node.inputs if value in self.values)
        forms = (self._shared.first.get(self._hash(value)) for value in constants)
        return next((form.packing for form in forms if form), {})

    def packed(
        self, value: Value, module: Module, packer: PackerSignature, packing: Packing
    ) -> PackedWeight:
        key = self._hash(value), packer.digest
        if (form := self._shared.by_packer.get(key)) is None:
            form = PackedWeight(self._pack(module, packer, self._contiguous(value)), packing)
            self._shared.by_packer[key] = form
            self._shared.first.setdefault(key[0], form)
        return form

    def release(self, values: Iterable[Value]) -> None:
        """One of the nodes that read these has them packed, and will not need them again."""
        for value in self.values.intersection(values):
            self._readers[value] -= 1
            if not self._readers[value]:
                del self._arrays[value]
                return_free_memory()

    def _hash(self, value: Value) -> bytes:
        if value not in self._hashes:
            digest = hashlib.sha256(str(value.type).encode())
            digest.update(self._contiguous(value).reshape(-1).view(np.uint8).data)
            self._hashes[value] = digest.digest()
        return self._hashes[value]

    def _contiguous(self, value: Value) -> Array:
        """A copy takes the place of a strided view, which frees what that viewed."""
        array = self._arrays[value]
        if not (array.flags.c_contiguous and array.flags.aligned):
            array = self._arrays[value] = aligned_copy(array)
        return array


class CpuWeights(Weights[Array]):
    def plain(self, value: Value) -> Array:
        array = self._arrays[value]
        if not array.flags.c_contiguous or address_of(array) % ALIGNMENT:
            array = self._arrays[value] = aligned_copy(array)
        return array

    def _pack(self, module: CpuModule, packer: PackerSignature, source: Array) -> Array:
        packed = aligned_empty(packer.packed.type.extents(), packer.packed.type.dtype)
        module.pack(packer, source, packed)
        return packed
