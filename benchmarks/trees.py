"""The leaf shapes of the parameter trees that the benchmarks use."""

import itertools
import math

import jax
from jax.typing import DTypeLike

Shapes = dict[str, tuple[int, ...]]


def get_llama_shapes(depth: int = 16) -> Shapes:
    """Returns the shapes of Llama-3.2-1B, whose output layer is tied to its embedding."""
    width, hidden, key_width = 2048, 8192, 512
    layer = dict.fromkeys(("query", "out"), (width, width))
    layer |= dict.fromkeys(("key", "value"), (width, key_width))
    layer |= dict.fromkeys(("gate", "up"), (width, hidden)) | {"down": (hidden, width)}
    layer |= dict.fromkeys(("attention_norm", "mlp_norm"), (width,))
    return {"embedding": (128256, width), "norm": (width,)} | _repeat_layer(layer, depth)


def get_gpt2_shapes(depth: int = 12, width: int = 768) -> Shapes:
    layer = dict.fromkeys(("norm1_scale", "norm1_bias", "norm2_scale", "norm2_bias"), (width,))
    for name, rows, columns in (("qkv", 1, 3), ("out", 1, 1), ("up", 1, 4), ("down", 4, 1)):
        layer |= {name: (rows * width, columns * width), f"{name}_bias": (columns * width,)}
    shapes = {"embedding": (50257, width), "position_embedding": (1024, width)}
    return shapes | {"norm_scale": (width,), "norm_bias": (width,)} | _repeat_layer(layer, depth)


def get_resnet50_shapes() -> Shapes:
    kernels, channels = [(7, 7, 3, 64)], 64
    for width, block_count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        kernels.append((1, 1, channels, 4 * width))
        for _ in range(block_count):
            kernels += [(1, 1, channels, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            channels = 4 * width
    shapes = {"head": (2048, 1000), "head_bias": (1000,)}
    for index, kernel in enumerate(kernels):
        name = f"conv{index:02}"
        shapes |= {name: kernel, f"{name}_scale": kernel[-1:], f"{name}_bias": kernel[-1:]}
    return shapes


def cycle_shapes(leaf_count: int, *shapes: tuple[int, ...]) -> Shapes:
    names = (f"leaf{index:05}" for index in range(leaf_count))
    return dict(zip(names, itertools.cycle(shapes)))


def select_hidden_matrices(shapes: Shapes) -> Shapes:
    return {name: x for name, x in shapes.items() if name.startswith("layer") and len(x) == 2}


def stack_hidden_matrices(shapes: Shapes, depth: int) -> Shapes:
    """Returns each hidden matrix of the one-layer model `shapes` with a leading layer axis."""
    return {name: (depth, *shape) for name, shape in select_hidden_matrices(shapes).items()}


def shrink_shapes(shapes: Shapes) -> Shapes:
    """Returns at most 3 leaves of at most 128 elements an axis, for dry runs."""
    leaves = itertools.islice(shapes.items(), 3)
    return {name: tuple(min(size, 128) for size in shape) for name, shape in leaves}


def count_parameters(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def create_abstract_tree(shapes: Shapes, dtype: DTypeLike) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}


def _repeat_layer(layer: Shapes, depth: int) -> Shapes:
    return {f"layer{i:02}_{name}": shape for i in range(depth) for name, shape in layer.items()}


LORA_SHAPES = (16, 4096), (4096, 16)
SMALL_SHAPES = (64, 64), (64,), (32, 128), (256,)

# Muon runs only on the trees whose names end in "-matrices" or "-stacked".
TREES = {
    "llama1b": get_llama_shapes(),
    "gpt2": get_gpt2_shapes(),
    "resnet50": get_resnet50_shapes(),
    "lora": cycle_shapes(448, *LORA_SHAPES),
    "leaf-537m": {"weight": (16384, 32768)},
    "leaf-67m": {"weight": (8192, 8192)},
    "small-1000": cycle_shapes(1000, *SMALL_SHAPES),
    "small-10000": cycle_shapes(10_000, *SMALL_SHAPES),
    "resnet50-channels-first": {name: x[::-1] for name, x in get_resnet50_shapes().items()},
    "columns-1": {"weight": (2**24, 1)},
    "columns-3": {"weight": (5_592_404, 3)},
    "columns-3-odd-rows": {"weight": (5_592_405, 3)},
    "columns-10": {"weight": (1_677_722, 10)},
    "columns-50257": {"weight": (384, 50257)},
    "odd-vector": {"weight": (2**24 - 1,)},
    "llama1b-matrices": select_hidden_matrices(get_llama_shapes()),
    "llama1b-stacked": stack_hidden_matrices(get_llama_shapes(1), 16),
    "gpt2-matrices": select_hidden_matrices(get_gpt2_shapes()),
    "gpt2-stacked": stack_hidden_matrices(get_gpt2_shapes(1), 12),
    "gpt2-2-layers-matrices": select_hidden_matrices(get_gpt2_shapes(2)),
    "gpt2-2-layers-stacked": stack_hidden_matrices(get_gpt2_shapes(1), 2),
}
