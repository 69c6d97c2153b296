"""The tensors that a file stores, as initializers or in Constant nodes."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

from optax_ext.onnx._loading.nodes import MALFORMED_MODEL_ERRORS
from optax_ext.onnx._loading.traversal import iterate_graphs, iterate_nodes

# A Constant node may also hold floats as a plain list, in its attribute `value_floats`.
Storage = onnx.TensorProto | onnx.AttributeProto


def get_constant_storage(node: onnx.NodeProto) -> Storage | None:
    """Returns the storage of a Constant node that can hold weights, or None for other nodes."""
    if node.op_type != "Constant" or (len(node.attribute), len(node.output)) != (1, 1):
        return None
    (attribute,) = node.attribute
    if (attribute.name, attribute.type) == ("value_floats", attribute.FLOATS):
        return attribute
    return attribute.t if (attribute.name, attribute.type) == ("value", attribute.TENSOR) else None


def iterate_local_tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, Storage]]:
    if graph.sparse_initializer:
        raise ValueError("Sparse initializers are not supported. Export the model with dense ones.")
    for tensor in graph.initializer:
        yield tensor.name, tensor
    for node in graph.node:
        if (storage := get_constant_storage(node)) is not None:
            yield node.output[0], storage


def iterate_stored_tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, Storage]]:
    """The graph's own tensors, and those in its branches and loops whose names are unique."""
    graphs = list(iterate_graphs(graph))
    names = Counter(value.name for g in graphs for value in (*g.input, *g.initializer))
    names.update(name for node in iterate_nodes(graph.node) for name in node.output)
    yield from iterate_local_tensors(graph)
    for inner in graphs[1:]:
        yield from (entry for entry in iterate_local_tensors(inner) if names[entry[0]] == 1)


def remove_tensors(graph: onnx.GraphProto, names: Container[str]) -> None:
    """Removes the stored tensors with these `names` from the branches and loops of `graph`."""
    for inner in list(iterate_graphs(graph))[1:]:
        for index in reversed(range(len(inner.node))):
            node = inner.node[index]
            if get_constant_storage(node) is not None and node.output[0] in names:
                del inner.node[index]
        for index in reversed(range(len(inner.initializer))):
            if inner.initializer[index].name in names:
                del inner.initializer[index]


def read_tensors(entries: Iterable[tuple[str, Storage]]) -> dict[str, np.ndarray]:
    tensors = {}
    for name, storage in entries:
        if name in tensors:
            raise ValueError(f"Tensor {name!r} is stored twice.")
        try:
            tensors[name] = _read_tensor(storage)
        except MALFORMED_MODEL_ERRORS as error:
            raise ValueError(f"Tensor {name!r} is corrupt: {error}") from error
    return tensors


def _read_tensor(storage: Storage) -> np.ndarray:
    if isinstance(storage, onnx.AttributeProto):
        return np.asarray(storage.floats, np.float32)
    if onnx.external_data_helper.uses_external_data(storage):
        raise ValueError("its external data is not loaded. Pass the model's path instead.")
    return numpy_helper.to_array(storage)


def clear_values(storage: Storage) -> None:
    """Frees the values, and keeps the dtype and the shape."""
    if isinstance(storage, onnx.AttributeProto):
        storage.ClearField("floats")
    else:
        for field in ("raw_data", helper.tensor_dtype_to_field(storage.data_type)):
            storage.ClearField(field)


def write_values(storage: Storage, weights: np.ndarray) -> None:
    """Writes `weights`, which have the stored dtype, into storage emptied by `clear_values`."""
    if isinstance(storage, onnx.AttributeProto):
        storage.floats.extend(weights.tolist())
    else:
        storage.raw_data = numpy_helper.from_array(weights).raw_data
