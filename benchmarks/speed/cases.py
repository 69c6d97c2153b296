"""The benchmark's cases: every implementation of every optimizer, and the trees they run on."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchmarks import optimizers
from benchmarks.optimizers import FORMATS, OPTIMIZERS, apply_gradients, jit_step
from benchmarks.reporting import matches_any

REFERENCE = "optax-float32"

Functions = tuple[Callable[[optax.Params], optax.OptState], jax.stages.Wrapped]
"""The function that creates the state, and the jitted step `(params, state, gradients)`."""


class JaxImplementation(NamedTuple):
    """`create_functions` takes optax_ext, the optimizer's name and whether leaves are stacked."""

    dtype: str
    create_functions: Callable[[ModuleType, str, bool], Functions]
    module: str = "optax"


class TorchImplementation(NamedTuple):
    """The optimizer `module.class_name`, with the keyword arguments `options`."""

    dtype: str
    module: str
    class_name: str
    options: tuple[tuple[str, Any], ...] = ()


class Case(NamedTuple):
    """One implementation of one optimizer on one tree."""

    tree: str
    optimizer: str
    implementation: str

    @property
    def name(self) -> str:
        return f"{self.optimizer}/{self.implementation}"

    @property
    def reference(self) -> "Case":
        return Case(self.tree, optimizers.get_reference_name(self.optimizer), REFERENCE)

    @property
    def uses_optax_ext(self) -> bool:
        return self.implementation.startswith("ox-")

    def get_implementation(self) -> JaxImplementation | TorchImplementation:
        return list_implementations(self.optimizer)[self.implementation]


def create_ox_functions(
    format_name: str, use_make_step: bool, ox: ModuleType, name: str, stacked: bool
) -> Functions:
    tx = optimizers.create_optimizer(name, ox, format_name, stacked)
    return tx.init, ox.make_step(tx) if use_make_step else jit_step(apply_gradients, tx)


def create_optax_functions(_: ModuleType, name: str, stacked: bool) -> Functions:
    tx = optimizers.create_optimizer(name, optax, stacked=stacked)
    return tx.init, jit_step(apply_gradients, tx)


def create_master_copy_functions(_: ModuleType, name: str, stacked: bool) -> Functions:
    """Optax updates a float32 copy of the parameters, and each step casts it to their dtype."""
    tx = optimizers.create_optimizer(name, optax, stacked=stacked)

    def init_state(params):
        master = optax.tree.cast(params, jnp.float32)
        return master, tx.init(master)

    def apply_step(params, state, gradients):
        state = apply_gradients(tx, *state, optax.tree.cast(gradients, jnp.float32))
        return optax.tree.cast_like(state[0], params), state

    return init_state, jit_step(apply_step)


def create_floor_functions(*_: object) -> Functions:
    """The traffic floor moves the 4-byte AdamW's 10 bytes a parameter with 3 integer operations."""

    def apply_step(params, state, gradients):
        state = jax.tree.map(lambda s, g: s + g.view(jnp.uint16), state, gradients)
        params = jax.tree.map(lambda p, s: (p.view(s.dtype) ^ (s & 1)).view(p.dtype), params, state)
        return params, state

    return functools.partial(optax.tree.zeros_like, dtype=jnp.uint16), jit_step(apply_step)


def create_flashoptim_functions(*_: object) -> Functions:
    tx = importlib.import_module("flashoptim_jax").flash_adamw(optimizers.LEARNING_RATE)
    return tx.init, jit_step(tx.step)


FUSED = (("fused", True),)
PEERS = {
    "adamw/floor": JaxImplementation("bfloat16", create_floor_functions),
    "adamw/torch-fused": TorchImplementation("float32", "torch.optim", "AdamW", FUSED),
    "adamw/flashoptim": TorchImplementation("bfloat16", "flashoptim", "FlashAdamW"),
    "adamw/flashoptim-jax": JaxImplementation(
        "bfloat16", create_flashoptim_functions, "flashoptim_jax"
    ),
    "adamw/bitsandbytes": TorchImplementation("bfloat16", "bitsandbytes.optim", "AdamW8bit"),
    "adamw/torchao": TorchImplementation(
        "bfloat16", "torchao.optim", "AdamW8bit", (("bf16_stochastic_round", True),)
    ),
    "sgd/torch-fused": TorchImplementation(
        "float32", "torch.optim", "SGD", (*FUSED, ("momentum", 0.9))
    ),
    "adafactor/torch": TorchImplementation("float32", "torch.optim", "Adafactor"),
    "muon/torch": TorchImplementation("float32", "torch.optim", "Muon"),
}

ADAMW_CASES = ["adamw/ox-8bit", "adamw/ox-float32", "adamw/floor", "adamw/torch-fused"]
# For each platform, the default trees and the patterns of the cases that run on them.
DEFAULT_SELECTIONS = {
    "cpu": {
        "gpt2": ["*"],
        **dict.fromkeys(["resnet50", "lora", "leaf-67m", "columns-10"], ADAMW_CASES),
        # PyTorch's Muon is excluded: without bfloat16 instructions, one step can take a minute.
        **dict.fromkeys(["gpt2-2-layers-matrices", "gpt2-2-layers-stacked"], ("*/ox-*",)),
    },
    "accelerator": {
        "llama1b": ["*"],
        **dict.fromkeys(["gpt2", "resnet50", "lora", "leaf-537m"], ADAMW_CASES),
        **dict.fromkeys(["llama1b-matrices", "llama1b-stacked"], ("*",)),
        **dict.fromkeys(["gpt2-matrices", "gpt2-stacked"], ("muon",)),
    },
}


@functools.cache
def list_implementations(optimizer: str) -> dict[str, JaxImplementation | TorchImplementation]:
    """Returns the installed implementations of `optimizer` by name."""
    definition, implementations = OPTIMIZERS[optimizer], {}
    for name in definition.formats:
        for suffix in ("", "-make_step") if (optimizer, name) == ("adamw", "8bit") else ("",):
            create_functions = functools.partial(create_ox_functions, name, bool(suffix))
            implementations[f"ox-{name}{suffix}"] = JaxImplementation(
                FORMATS[name].dtype, create_functions
            )
    if not definition.reference:
        implementations[REFERENCE] = JaxImplementation("float32", create_optax_functions)
    if not definition.reference and "master" in definition.formats:
        implementations["optax-master"] = JaxImplementation(
            "bfloat16", create_master_copy_functions
        )
    for name, peer in PEERS.items():
        if name.startswith(f"{optimizer}/") and importlib.util.find_spec(peer.module.split(".")[0]):
            implementations[name.removeprefix(f"{optimizer}/")] = peer
    return implementations


def list_cases(tree: str, patterns: Sequence[str]) -> Iterator[Case]:
    """Yields the cases on `tree` that match `patterns`. Each is timed beside its reference."""
    for optimizer, definition in OPTIMIZERS.items():
        if definition.matrices_only == tree.endswith(("-matrices", "-stacked")):
            for implementation in list_implementations(optimizer):
                case = Case(tree, optimizer, implementation)
                if implementation != REFERENCE and matches_any(case.name, patterns):
                    yield case
