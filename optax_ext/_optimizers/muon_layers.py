"""Recognizes a model's hidden matrices, and their input and output axes, from names and shapes."""

import collections
import re
from typing import NamedTuple

import jax.numpy as jnp

from optax_ext._engine.validation import MismatchError
from optax_ext._utils import trees
from optax_ext._utils.matrix_axes import Axes, MatrixAxes, Shape
from optax_ext._utils.trees import Path, Tree

# Names are compared in snake case.
_EMBEDDING = re.compile(r"(^|_)((un|pos|tok)?emb(s|eds?|edder|eddings?)?|wte|wpe)\d*(_|$)")
# A patch or time-step embedding is an ordinary layer, not a table of rows that are looked up.
_PROJECTION = re.compile(r"(^|_)(patch|time|timestep)(_|$)")
_HEAD = re.compile(
    r"(\w+_)?(lm_?head|logits|classifier)(_\w+)?|((output|cls|mlm|classification)_)?head"
    r"|readout|output_layer"
)
# Inside a block these name an ordinary layer, such as the last one of its attention.
_TOP_LEVEL_NAME = re.compile(r"output|out|proj_out|fc|score|final_layer|shared")
# Hugging Face's heads have a hidden layer, and then one of these.
_HEAD_OUTPUT = re.compile(r"(lm_head|predictions|classifier) (decoder|out_proj)")
_VECTOR = re.compile(r"(\w+_)?(bias(_table)?|scale)")
_NORMALIZATION = re.compile(r"\w*norm_?\d*|ln(_\w+|\d*)")
_WRAPPER = re.compile(r"params|model|kernel|weight|w|\d+")
_GENERIC_LAYER = re.compile(r"(dense|linear|layers?|proj|projection|fc|table)(_?\d+)?")
_CONVOLUTION = re.compile(r"conv|patch")
_QUERY = re.compile(r"query|w?q|(q|query)_proj")
_KEY_OR_VALUE = re.compile(r"key|value|w?[kv]|([kv]|key|value)_proj")
_ATTENTION_OUTPUT = re.compile(r"out|output|w?o|(o|out|output)_proj")
# In Hugging Face's GPT-2, these store their input axis first.
_TRANSPOSED_LINEAR = re.compile(r"c_(attn|fc|proj)")
_MAX_WINDOW_LENGTH = 7


class _Layer(NamedTuple):
    """One layer of a leaf.

    Attributes:
        names: The parts of its path.
        shape: Its shape, without the layer axes.
        equinox_class: The name of the class in `equinox.nn` that holds it, or "".
        has_torch_name: Whether its key is like those of a PyTorch state dict, such as "fc.weight".
    """

    names: tuple[str, ...]
    shape: Shape
    equinox_class: str
    has_torch_name: bool

    @property
    def modules(self) -> tuple[str, ...]:
        """`names` without list indices and without the names that every layer has."""
        return tuple(name for name in self.names if not _WRAPPER.fullmatch(name))


def _split_names(path: Path) -> tuple[str, ...]:
    parts = re.findall(r"\w+", " ".join(path))
    return tuple(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", part).lower() for part in parts)


def _get_equinox_class(node: object) -> str:
    """The name of the class of `node` in `equinox.nn`, if it is a layer that has a weight."""
    names = (cls.__name__ for cls in type(node).__mro__ if cls.__module__.startswith("equinox.nn"))
    name = next(names, "")
    return name if name and (hasattr(node, "weight") or hasattr(node, "weight_ih")) else ""


class _Model:
    """The layers of a model, indexed so that a layer can be compared with its siblings."""

    def __init__(self, params: Tree, shapes: dict[Path, Shape]) -> None:
        nodes = trees.flatten_by_path(params, lambda node: bool(_get_equinox_class(node)))
        self.layers = {
            path: _Layer(
                _split_names(path),
                shape,
                _get_equinox_class(nodes.get(path[:-1])),
                "".join(path[-1:]).endswith(".weight']"),
            )
            for path, shape in shapes.items()
        }
        self._shapes = {layer.names: layer.shape for layer in self.layers.values()}
        self._matrix_counts = collections.Counter[tuple[str, ...]]()
        self._kernels: dict[tuple[str, ...], dict[str, Shape]] = collections.defaultdict(dict)
        for layer in self.layers.values():
            if len(layer.shape) > 1 and layer.modules:
                self._matrix_counts.update(layer.modules[:n] for n in range(len(layer.modules)))
            if len(layer.shape) == 3 and layer.modules:
                self._kernels[layer.modules[:-1]][layer.modules[-1]] = layer.shape

    def is_hidden_matrix(self, layer: _Layer) -> bool:
        shape, modules = layer.shape, layer.modules
        if len(shape) < 2 or (len(shape) > 2 and sum(length > 1 for length in shape) < 2):
            return False
        if layer.equinox_class.endswith(("Embedding", "Norm")):
            return False
        if not modules:
            return True
        if _VECTOR.fullmatch(modules[-1]) or _NORMALIZATION.fullmatch(modules[-1]):
            return False
        if _HEAD_OUTPUT.fullmatch(" ".join(modules[-2:])):
            return False
        # A generic name, as in `head/Dense_0`, defers to a parent that holds no other matrix.
        while (
            len(modules) > 1
            and _GENERIC_LAYER.fullmatch(modules[-1])
            and self._matrix_counts[modules[:-1]] == 1
        ):
            modules = modules[:-1]
        if _EMBEDDING.search(modules[-1]) and not any(map(_PROJECTION.search, modules[-2:])):
            return False
        is_top_level = len(modules) == 1 and len(shape) == 2
        is_top_level_match = is_top_level and _TOP_LEVEL_NAME.fullmatch(modules[0])
        return not (is_top_level_match or _HEAD.fullmatch(modules[-1]))

    def find_output_axes(self, layer: _Layer) -> Axes | None:
        """The output axes of a hidden matrix, or None if they are unknown. The rest are inputs."""
        shape, rank = layer.shape, len(layer.shape)
        if layer.equinox_class:
            return (0,)
        bias_shape = self._shapes.get((*layer.names[:-1], "bias"))
        if rank == 2:
            return (0,) if self._has_outputs_first(layer, bias_shape) else (1,)
        if rank == 3 and (axes := self._find_attention_output_axes(layer)):
            return axes
        last, first = (rank - 1, shape[:-2]), (0, shape[2:])
        layouts = {("kernel",): [last], ("weight",): [first, last]}
        for axis, window in layouts.get(layer.names[-1:], [last, first]):  # type: ignore[arg-type]
            if _is_convolution(layer, window, bias_shape, shape[axis]):
                return (axis,)
        return None

    def _has_outputs_first(self, layer: _Layer, bias_shape: Shape | None) -> bool:
        if not layer.has_torch_name:
            return False
        if bias_shape is not None and layer.shape[0] != layer.shape[1]:
            return bias_shape == layer.shape[:1]
        return not _TRANSPOSED_LINEAR.fullmatch(layer.names[-2])

    def _find_attention_output_axes(self, layer: _Layer) -> Axes | None:
        """Recognizes (input, heads, head size) kernels beside one of (heads, head size, output)."""
        if not layer.modules:
            return None
        kernels, name = self._kernels[layer.modules[:-1]], layer.modules[-1]
        heads = {shape[1:] for key, shape in kernels.items() if _QUERY.fullmatch(key)}
        if heads.isdisjoint(
            x[:2] for key, x in kernels.items() if _ATTENTION_OUTPUT.fullmatch(key)
        ):
            return None
        if _QUERY.fullmatch(name) or _KEY_OR_VALUE.fullmatch(name):
            return (1, 2)
        return (2,) if _ATTENTION_OUTPUT.fullmatch(name) else None


def _is_convolution(
    layer: _Layer, window: Shape, bias_shape: Shape | None, output_count: int
) -> bool:
    """Whether `layer` is a convolution kernel with this `window`, and not a stack of matrices."""
    if bias_shape is not None:
        return bias_shape == (output_count,)
    is_small_square = len(window) > 1 and window[-1] == window[-2] <= _MAX_WINDOW_LENGTH
    is_square_or_line = len(window) == 1 or window[-1] == window[-2] or 1 in window
    is_named = any(map(_CONVOLUTION.search, layer.modules[-2:]))
    return is_small_square or (is_named and is_square_or_line)


def find_hidden_matrices(params: Tree, layer_axes: dict[Path, Axes]) -> dict[Path, MatrixAxes]:
    """Of the leaves in `layer_axes`, those that suit Muon, each with its input and output axes."""
    leaves = trees.flatten_by_path(params)
    shapes = {path: jnp.shape(leaves[path]) for path in layer_axes}
    own_axes = {
        path: [axis for axis in range(len(shape)) if axis not in layer_axes[path]]
        for path, shape in shapes.items()
    }
    model = _Model(params, {p: tuple(shapes[p][axis] for axis in x) for p, x in own_axes.items()})
    matrices = {}
    for path, layer in model.layers.items():
        if not model.is_hidden_matrix(layer):
            continue
        if (indices := model.find_output_axes(layer)) is None:
            raise MismatchError(
                f"muon cannot tell what the matrices are in {trees.format_path(path)}, of shape "
                f"{shapes[path]}. If it stacks layers or experts, name their axes in layer_axes. "
                "Otherwise give it MuonDimensionNumbers in muon_weight_dimension_numbers, or None "
                "there to leave it to AdamW."
            )
        outputs = tuple(own_axes[path][index] for index in indices)
        matrices[path] = MatrixAxes(tuple(x for x in own_axes[path] if x not in outputs), outputs)
    return matrices
