"""The memory of a whole training step of a large model through `make_train_step`."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_ext as ox
from benchmarks.gpu import h100, llama
from benchmarks.optimizers import FORMATS, OPTIMIZERS, apply_gradients, jit_step

MAX_SEQUENCE_LENGTH = 2048
GIB = 2**30
LAYER_AXES = {"adafactor": llama.LAYER_AXES, "muon": llama.MUON_LAYER_AXES}


class Workload(NamedTuple):
    """`optimizer` is a key of `OPTIMIZERS`, and `format_name` one of `FORMATS`."""

    config: llama.ModelConfig
    token_count: int
    optimizer: str
    format_name: str

    @property
    def batch_shape(self) -> tuple[int, int]:
        length = min(self.token_count, MAX_SEQUENCE_LENGTH)
        return self.token_count // length, length

    def create_optimizer(self) -> optax.GradientTransformation:
        options = {"layer_axes": LAYER_AXES[self.optimizer]} if self.optimizer in LAYER_AXES else {}
        return OPTIMIZERS[self.optimizer].factory(
            ox, **options, **FORMATS[self.format_name].options
        )

    def create_abstract_arguments(self, tx: optax.GradientTransformation) -> tuple:
        """Returns the parameters, the optimizer state and a batch of windows."""
        params, (count, length) = llama.create_abstract_params(self.config), self.batch_shape
        windows = jax.ShapeDtypeStruct((count, length + 1), jnp.int32)
        return params, jax.eval_shape(tx.init, params), windows


ROWS = {
    "36b/adafactor": Workload(llama.QWEN_3_32B._replace(depth=71), 4096, "adafactor", "32bit"),
    "33b/adafactor": Workload(llama.QWEN_3_32B, 4096, "adafactor", "32bit"),
    "24b/muon": Workload(llama.MISTRAL_SMALL_24B, 4096, "muon", "8bit"),
    "15b/clip-adamw": Workload(llama.QWEN_3_14B, 4096, "clip-adamw", "8bit"),
    "7b/adamw-master": Workload(llama.LLAMA_2_7B, 512, "adamw", "master"),
    "7b/adamw-16bit-master": Workload(llama.LLAMA_2_7B, 512, "adamw", "16bit-master"),
    "7b/adamw": Workload(llama.LLAMA_2_7B, 512, "adamw", "8bit"),
    "7b/clip-adamw": Workload(llama.LLAMA_2_7B, 512, "clip-adamw", "8bit"),
    "7b/muon": Workload(llama.LLAMA_2_7B, 512, "muon", "8bit"),
    "7b/adafactor": Workload(llama.LLAMA_2_7B, 512, "adafactor", "32bit"),
}


def make_ordinary_step(loss: Callable, tx: optax.GradientTransformation) -> jax.stages.Wrapped:
    def apply_step(params, state, windows):
        value, gradients = jax.value_and_grad(loss)(params, windows)
        return *apply_gradients(tx, params, state, gradients), value

    return jit_step(apply_step)


def make_limited_step(loss: Callable, tx: optax.GradientTransformation) -> jax.stages.Wrapped:
    """Passes the H100's memory size, because the default limit is that of the host's device."""
    return ox.make_train_step(loss, tx, memory_limit=h100.DEVICE_INFO["device_memory_size"])


def measure_train_step(
    make_step: Callable[..., jax.stages.Wrapped], workload: Workload
) -> dict[str, str]:
    tx = workload.create_optimizer()
    arguments = workload.create_abstract_arguments(tx)
    compiled = h100.compile_step(h100.lower_step(make_step(llama.compute_loss, tx), *arguments))
    return {
        "Parameters": f"{optax.tree.size(arguments[0]) / 1e9:.1f}B",
        "Tokens": str(workload.token_count),
        "Peak, GiB": f"{h100.get_peak_bytes(compiled) / GIB:.1f}",
        "Temporaries, GiB": f"{compiled.memory_analysis().temp_size_in_bytes / GIB:.1f}",
    }


def list_rows() -> Iterator[tuple[str, Callable[[], dict[str, str]]]]:
    """Yields the name of each row, and a function that measures it."""
    for section, make_step in (("train", make_limited_step), ("ordinary", make_ordinary_step)):
        for name, row in ROWS.items():
            yield f"{section}/{name}", functools.partial(measure_train_step, make_step, row)
