"""Reads a model with its external data, and writes one atomically."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.external_data_helper import (
    ExternalDataInfo,
    load_external_data_for_model,
    uses_external_data,
)

from optax_ext.onnx._loading import limits
from optax_ext.onnx._loading.nodes import MALFORMED_MODEL_ERRORS
from optax_ext.onnx._loading.traversal import iterate_nodes

Source = str | os.PathLike[str] | onnx.ModelProto
"""The path of an ONNX file, or a model in memory."""

# A protocol buffer holds at most 2 GiB. The margin is for the rest of the graph.
MAX_INLINE_BYTES = 2**31 - 2**26


def copy_model(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def describe_source(source: Source) -> str:
    return "The ModelProto" if isinstance(source, onnx.ModelProto) else str(source)


def read_model(source: Source) -> onnx.ModelProto:
    """Returns a model that the caller may change, with every tensor in memory."""
    if isinstance(source, onnx.ModelProto):
        model = copy_model(source)
    elif isinstance(source, str | os.PathLike):
        model = _read_file(Path(source))
    else:
        raise TypeError(f"Expected a path or an onnx.ModelProto, got {type(source).__name__}.")
    origin = describe_source(source)
    # A file truncated between two fields still parses, and the opsets come after the graph.
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"{origin} has no outputs or no opset: it is truncated or not a model.")
    if missing := [tensor.name for tensor in model.graph.initializer if uses_external_data(tensor)]:
        raise ValueError(
            f"{origin} lacks the external data of {missing}. Pass the model's path instead."
        )
    # Protocol buffers give a string that is not UTF-8 as bytes.
    graph = model.graph
    names = [value.name for value in (*graph.input, *graph.output, *graph.initializer)]
    for node in iterate_nodes(graph.node):
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
    if invalid_names := [name for name in names if not isinstance(name, str)]:
        raise ValueError(f"{origin} is corrupt: the name {invalid_names[0]!r} is not UTF-8.")
    return model


def _read_file(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError(f"{path} is truncated or not an ONNX model ({error}).") from error
    try:
        _check_external_size(model, path.parent)
        load_external_data_for_model(model, str(path.parent))
    except (*MALFORMED_MODEL_ERRORS, OSError) as error:
        raise ValueError(
            f"The external data of {path} is missing or incomplete; keep the data file that was "
            f"exported with it in the same directory. {error}"
        ) from error
    return model


def _check_external_size(model: onnx.ModelProto, directory: Path) -> None:
    sizes, total = {}, 0
    for tensor in filter(uses_external_data, _iterate_tensors(model)):
        info = ExternalDataInfo(tensor)
        file = (directory / info.location).stat()
        sizes[file.st_dev, file.st_ino] = file.st_size
        total += min(file.st_size, info.length or file.st_size - (info.offset or 0))
    if total > limits.MAX_EXTERNAL_DATA_RATIO * sum(sizes.values()):
        raise ValueError(
            f"Its tensors take {total} bytes from {sum(sizes.values())} bytes of data; the limit "
            f"is {limits.MAX_EXTERNAL_DATA_RATIO} times the data."
        )


def _iterate_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    pending = [*model.graph.node, *(node for f in model.functions for node in f.node)]
    while pending:
        for attribute in pending.pop().attribute:
            yield from (attribute.t, *attribute.tensors)
            for graph in (attribute.g, *attribute.graphs):
                yield from graph.initializer
                pending.extend(graph.node)


def write_model(model: onnx.ModelProto, path: str | os.PathLike[str], weight_bytes: int) -> None:
    """Replaces `path` atomically, keeping its permissions. May clear the weights of `model`."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: create the directory {target.parent}.")
    # A rename would replace even what could not be opened for writing.
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise PermissionError(f"{path} is not a writable file. Save to another path.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as directory:
        temporary_path = Path(directory, target.name)
        # A unique name, so that the old model's data is intact until the model is replaced.
        data = Path(directory, f"{target.name}.{uuid.uuid4().hex[:8]}.data")
        external = weight_bytes > MAX_INLINE_BYTES
        onnx.save(
            model,
            temporary_path,
            "protobuf",
            save_as_external_data=external,
            location=data.name,
            convert_attribute=True,
        )
        for file in (data, temporary_path) if external else (temporary_path,):
            with file.open("r+b") as written:
                os.fsync(written.fileno())
            shutil.copymode(target if target.exists() else temporary_path, file)
            file.replace(target.with_name(file.name))
