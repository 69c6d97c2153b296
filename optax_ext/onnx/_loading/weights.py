"""Decides which stored tensors train: from the exporter's metadata, their uses and their values."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx

from optax_ext.onnx._loading import patterns
from optax_ext.onnx._loading.traversal import iterate_graphs
from optax_ext.onnx._loading.uses import Use
from optax_ext.onnx._operators.tensors import is_float

Trainable = Collection[str] | Mapping[str, bool]
"""Names or patterns of the only tensors to train, or a mapping that overrides the defaults."""

LITERAL = "a constant of the graph"
_LAYER = {Use.MATRIX, Use.BIAS, Use.AFFINE}
_TORCH_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"


def find_frozen_tensors(
    model: onnx.ModelProto, stored: Mapping[str, np.ndarray], uses: Mapping[str, set[Use]]
) -> dict[str, str]:
    """Returns the reason why each float tensor that does not train by default is fixed."""
    declared = _read_pytorch_labels(model.graph)
    initializers = {t.name for graph in iterate_graphs(model.graph) for t in graph.initializer}
    # Paddle keeps its weights in Constant nodes. Other exporters keep only literals there.
    weights_are_initializers = any(
        uses[name] & _LAYER and is_float(stored[name]) for name in initializers & stored.keys()
    )
    reasons = {}
    for name, value in stored.items():
        if not is_float(value):
            continue
        if declared:
            literal = name not in declared
        else:
            literal = weights_are_initializers and name not in initializers
        named = _is_named_as_parameter(name, model.producer_name, name in initializers)
        reason = _explain_untrainable(value, uses[name]) or _explain_generated(
            value, uses[name], name in declared
        )
        if reason is None and name in declared:
            reason = None if declared[name] else "a buffer in PyTorch"
        elif reason is None:
            reason = _explain_by_heuristics(value, uses[name], literal, name in initializers, named)
        if reason is not None:
            reasons[name] = reason
    return reasons


def _is_named_as_parameter(name: str, producer: str, initializer: bool) -> bool:
    """PyTorch names a tensor after the attribute of its module, and Paddle as `layer.w_0`."""
    if producer == "pytorch":
        return initializer and not re.fullmatch(r"\d+|.*::.*|val_.*", name)
    return bool(re.search(r"\.[wb]_\d+$", name))


def _explain_untrainable(value: np.ndarray, uses: set[Use]) -> str | None:
    if not uses or not value.size:
        return "no gradient reaches it"
    if not np.isfinite(value).all():
        return "not finite"
    return Use.SETTING.value if Use.SETTING in uses else None


def _explain_generated(value: np.ndarray, uses: set[Use], declared: bool) -> str | None:
    """Also checks a `declared` parameter, because models store frozen tables as parameters."""
    if Use.MATRIX in uses or value.size == 1:
        return None
    if patterns.is_mask(value) and (Use.LOOKUP not in uses or value.min() < 0):
        return "a mask"
    if patterns.is_positional_encoding(value, sinusoids_only=declared or Use.LOOKUP in uses):
        return "a table of positions"
    return None


def _explain_by_heuristics(
    value: np.ndarray, uses: set[Use], literal: bool, initializer: bool, named: bool
) -> str | None:
    if Use.INPUT_STATISTIC in uses:
        return Use.INPUT_STATISTIC.value
    if Use.MATRIX in uses:
        return None
    if literal and (not uses & _LAYER or patterns.is_uniform(value)):
        return LITERAL
    if value.size == 1 and not named:
        # tf2onnx gives a literal the rank of the tensor that it is added to.
        learned = _LAYER | {Use.OFFSET} if initializer and value.ndim == 1 else _LAYER
        return None if value.ndim and uses <= learned and abs(value) < 1e4 else "a single number"
    return None


def _read_pytorch_labels(graph: onnx.GraphProto) -> dict[str, bool]:
    """Returns whether each tensor labelled by PyTorch's dynamo exporter was a `Parameter`."""
    signature = "".join(e.value for e in graph.metadata_props if e.key == _TORCH_SIGNATURE)
    entries = re.findall(r"(?m)^\w+: (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", signature)
    declared = {name: kind == "PARAMETER" for kind, name in entries}
    # Its optimizer renames a weight that it transposes or joins to another, and notes the sources.
    for value in graph.value_info if declared else ():
        for entry in value.metadata_props:
            if entry.key == _FOLDED_FROM:
                sources = [s for s in re.findall(r"'([^']*)'", entry.value) if s in declared]
                if sources:
                    declared.setdefault(value.name, any(declared[source] for source in sources))
    return declared


def apply_trainable_option(
    stored: Mapping[str, np.ndarray], frozen: Mapping[str, str], trainable: Trainable | None
) -> dict[str, str]:
    """Returns `frozen` with `trainable` applied. `load` documents its forms."""
    if trainable is None:
        return dict(frozen)
    if isinstance(trainable, str) or not isinstance(trainable, Iterable):
        raise TypeError(
            f"trainable must be a list of names, or a dict from names to True or False; got "
            f"{trainable!r}. Write one name as a list too."
        )
    floats = dict.fromkeys(name for name, value in stored.items() if is_float(value))
    weights = [name for name in floats if name not in frozen]
    if isinstance(trainable, Mapping):
        choices, result = trainable, dict(frozen)
    else:
        choices, result = (
            dict.fromkeys(trainable, True),
            dict.fromkeys(weights, "not chosen") | dict(frozen),
        )
    for key, is_trainable in choices.items():
        names = [key] if key in floats else [n for n in weights if fnmatch.fnmatchcase(n, key)]
        if not names:
            raise ValueError(
                f"trainable has {key!r}, which is no float tensor of the file and matches none of "
                "its weights. print(load(path)) lists their names."
            )
        for name in names:
            if not is_trainable:
                result.setdefault(name, "not chosen")
            elif np.isfinite(stored[name]).all():
                result.pop(name, None)
            else:
                raise ValueError(f"{name!r} is not finite, so it cannot train. Omit it.")
    return result


def select_trainable(
    stored: Mapping[str, np.ndarray], frozen: Collection[str]
) -> dict[str, np.ndarray]:
    return {name: value for name, value in stored.items() if is_float(value) and name not in frozen}


def find_tied_weights(
    weights: Mapping[str, np.ndarray], uses: Mapping[str, set[Use]], trainable: Trainable | None
) -> dict[str, str]:
    """Maps each matrix that is the exact transpose of an embedding to that embedding.

    An exporter that folds the transpose of a language model's tied head stores the table twice.
    A matrix that the caller names in `trainable` stays a parameter of its own.
    """
    matrices = {n: w for n, w in weights.items() if w.ndim == 2 and min(w.shape) > 1}
    embeddings = {
        (w.shape, w.dtype, w[-1].tobytes()): name
        for name, w in matrices.items()
        if Use.LOOKUP in uses[name] and not patterns.is_uniform(w[-1])
    }
    ties = {}
    for name, w in matrices.items():
        if name in (trainable or ()):
            continue
        source = embeddings.get((w.T.shape, w.dtype, w[:, -1].tobytes()))
        if source and uses[name] == {Use.MATRIX} and np.array_equal(w.T, matrices[source]):
            ties[name] = source
    return ties
