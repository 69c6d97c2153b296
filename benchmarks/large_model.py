"""Times whole training steps of large models on a GPU, beside PyTorch if Transformers is installed.

Rows are named MODEL/TOKENS/IMPLEMENTATION. Two such models do not fit one card, so the rows run one
after another. Every row recomputes its layers in the backward pass.
"""

import argparse
import functools
import gc
import importlib.util
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import optax_ext as ox
from benchmarks.gpu import h100, llama
from benchmarks.gpu.train_step import GIB, ROWS, Workload, make_ordinary_step
from benchmarks.optimizers import LEARNING_RATE
from benchmarks.reporting import format_error, format_line, format_table, matches_any
from benchmarks.timing import time_interleaved

TOKEN_COUNTS = (512, 4096)
WARMUP_STEP_COUNT, TIMED_STEP_COUNT = 2, 5
TINY_CONFIG = llama.ModelConfig(2, 128, 256, 2, 1, 512)
Cells = dict[str, str]

# Name: the function that makes the step, and the workload.
JAX_ROWS = {
    f"8b/{count}/{label}": (make_step, Workload(llama.LLAMA_3_8B, count, optimizer, format_name))
    for count in TOKEN_COUNTS
    for label, make_step, optimizer, format_name in (
        ("ordinary-adamw", make_ordinary_step, "adamw", "8bit"),
        ("adamw", ox.make_train_step, "adamw", "8bit"),
        ("clip-adamw", ox.make_train_step, "clip-adamw", "8bit"),
        ("muon", ox.make_train_step, "muon", "8bit"),
        ("adafactor", ox.make_train_step, "adafactor", "32bit"),
    )
} | {
    name.replace("/", f"/{ROWS[name].token_count}/"): (ox.make_train_step, ROWS[name])
    for name in ("15b/clip-adamw", "24b/muon", "33b/adafactor", "36b/adafactor")
}
# Name: the module that the row needs, and the workload.
TORCH_ROWS = {
    f"8b/{count}/{module}": (module, Workload(llama.LLAMA_3_8B, count, "adamw", ""))
    for module in ("torch", "flashoptim")
    for count in TOKEN_COUNTS
    if importlib.util.find_spec(module) and importlib.util.find_spec("transformers")
}


def time_steps(run_step: Callable[[], float], workload: Workload) -> Cells:
    """`run_step` waits for one step on a fixed batch and returns its loss, which must fall."""
    losses = []
    step_count = WARMUP_STEP_COUNT + TIMED_STEP_COUNT
    times = time_interleaved({"step": lambda: losses.append(run_step())}, step_count)["step"]
    milliseconds = statistics.median(times[WARMUP_STEP_COUNT:])
    return {
        "Step, ms": f"{milliseconds:.0f}",
        "Tokens a second": f"{1000 * workload.token_count / milliseconds:.0f}",
        "Loss": f"{losses[0]:.2f} -> {losses[-1]:.2f}",
    }


def measure_torch_row(module: str, workload: Workload, device: str) -> Cells:
    """Trains Transformers' Llama in eager mode, with bfloat16 weights."""
    import torch
    import transformers

    gc.collect()
    config = workload.config
    llama_config = transformers.LlamaConfig(
        num_hidden_layers=config.depth,
        hidden_size=config.width,
        intermediate_size=config.hidden_size,
        num_attention_heads=config.head_count,
        num_key_value_heads=config.key_head_count,
        head_dim=llama.HEAD_SIZE,
        vocab_size=config.vocabulary_size,
        use_cache=False,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(llama_config, dtype=torch.bfloat16)
        batch = torch.randint(config.vocabulary_size, workload.batch_shape)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    if module == "flashoptim":
        flashoptim = importlib.import_module(module)
        optimizer = flashoptim.FlashAdamW(model.parameters(), lr=LEARNING_RATE)
        release = flashoptim.enable_gradient_release(model, optimizer)
    else:
        optimizer, release = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True), None

    def run_step() -> float:
        loss = model(batch, labels=batch).loss
        loss.backward()
        if release is None:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    if device == "cpu":
        return time_steps(run_step, workload)
    torch.cuda.reset_peak_memory_stats()
    cells = time_steps(run_step, workload)
    if release is not None:
        release.remove()
    return cells | {"Peak, GiB": f"{torch.cuda.max_memory_allocated() / GIB:.1f}"}


def create_params(config: llama.ModelConfig) -> dict:
    """Returns random matrices that are equal in all layers, which needs little scratch memory."""

    def create_leaf(path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        if path[-1].key.endswith("norm"):
            return jnp.ones(leaf.shape, leaf.dtype)
        matrix = 0.02 * jax.random.normal(jax.random.key(0), leaf.shape[-2:], leaf.dtype)
        return jnp.broadcast_to(matrix, leaf.shape)

    return jax.tree.map_with_path(create_leaf, llama.create_abstract_params(config))


def compile_jax_row(make_step: Callable, workload: Workload) -> list[jax.stages.Compiled]:
    """Returns the executables that create the parameters, create the state and take a step."""
    attention = "cudnn" if jax.default_backend() == "gpu" else None
    tx = workload.create_optimizer()
    arguments = workload.create_abstract_arguments(tx)
    step = make_step(functools.partial(llama.compute_loss, attention=attention), tx)
    return [
        jax.jit(functools.partial(create_params, workload.config)).lower().compile(),
        jax.jit(tx.init).lower(arguments[0]).compile(),
        step.lower(*arguments).compile(),
    ]


def measure_jax_row(executables: list[jax.stages.Compiled], workload: Workload) -> Cells:
    init_params, init_state, step = executables
    params = init_params()
    state, (count, length) = init_state(params), workload.batch_shape
    vocabulary_size = workload.config.vocabulary_size
    windows = np.random.default_rng(0).integers(vocabulary_size, size=(count, length + 1))

    def run_step() -> float:
        nonlocal params, state
        params, state, loss = jax.block_until_ready(step(params, state, windows.astype(np.int32)))
        return float(loss)

    peak = h100.get_peak_bytes(step) / GIB
    return time_steps(run_step, workload) | {"Peak, GiB": f"{peak:.1f}"}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_model", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=" ".join(JAX_ROWS | TORCH_ROWS))
    parser.add_argument("--tiny", action="store_true", help="a dry run of a small model on the CPU")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.985")
    changes = {"config": TINY_CONFIG, "token_count": 16} if arguments.tiny else {}
    torch_rows, jax_rows = (
        {
            name: (argument, workload._replace(**changes))
            for name, (argument, workload) in rows.items()
            if matches_any(name, arguments.patterns)
        }
        for rows in (TORCH_ROWS, JAX_ROWS)
    )
    table = []

    def add_row(name: str, measure: Callable[[], Cells]) -> None:
        try:
            table.append({"Row": name, **measure()})
        except Exception as error:
            table.append({"Row": name, "Error": format_error(error)})
        print(format_line(table[-1]), file=sys.stderr, flush=True)

    # PyTorch runs first, because JAX never returns memory to the driver.
    device = "cpu" if arguments.tiny else "cuda"
    for name, row in torch_rows.items():
        add_row(name, functools.partial(measure_torch_row, *row, device))
    if torch_rows:
        gc.collect()
        importlib.import_module("torch").cuda.empty_cache()
    with ThreadPoolExecutor() as pool:
        futures = {name: pool.submit(compile_jax_row, *row) for name, row in jax_rows.items()}
    for name, future in futures.items():
        add_row(name, lambda x=future, name=name: measure_jax_row(x.result(), jax_rows[name][1]))
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n\n{format_table(table)}")
    return int(any("Error" in row for row in table))


if __name__ == "__main__":
    sys.exit(main())
