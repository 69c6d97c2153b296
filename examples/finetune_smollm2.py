"""Fine-tunes a pretrained SmolLM2 in 5 bytes a parameter, and then with Optax in float32.

    pip install flax huggingface_hub orbax-checkpoint safetensors "tokenizers>=1" tqdm
    python -m examples.finetune_smollm2 [--text FILE] [--output-directory DIRECTORY]

The same command resumes an interrupted run from its last checkpoint. See docs/finetune.md.
"""

import argparse
import concurrent.futures
import dataclasses
import json
import multiprocessing
import resource
import statistics
import sys
import time
import zlib
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from tokenizers import Tokenizer
from tqdm import tqdm

import optax_ext as ox
from examples import smollm2
from examples.language_model import create_validation_batch
from examples.train_scanned import make_ordinary_step

VALIDATION_BATCH_COUNT = 4
OPTIMIZER_LABELS = {"optax_ext": "optax_ext, bfloat16", "optax": "Optax, float32"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The values that a resumed run must share with its checkpoint."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    steps: int = 100
    batch_size: int = 1
    sequence_length: int = 128
    learning_rate: float = 1e-4


class Result(NamedTuple):
    bytes_per_parameter: float
    initial_loss: float
    final_loss: float
    tokens_per_second: float
    peak_memory: int


def load_tokens(model_directory: Path, text_path: Path | None = None) -> np.ndarray:
    """Tokenizes `text_path`, or by default the language reference that Python includes."""
    text = text_path.read_text("utf-8") if text_path else "\n".join(dict.fromkeys(topics.values()))
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json")).compile()
    return np.array(tokenizer.encode(text).ids, np.int32)


def split_tokens(tokens: np.ndarray, settings: Settings) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns the first 90% of `tokens` for training, and validation batches from the rest."""
    length, validation_count = settings.sequence_length, len(tokens) // 10
    if validation_count <= length:
        raise ValueError(
            f"The text has {len(tokens)} tokens, but sequence_length={length} requires "
            f"{10 * (length + 1)}. Use a longer text or a smaller sequence_length."
        )
    row_count = VALIDATION_BATCH_COUNT * settings.batch_size
    windows = create_validation_batch(tokens[-validation_count:], row_count, length)
    return tokens[:-validation_count], np.split(windows, VALIDATION_BATCH_COUNT)


def sample_batch(tokens: np.ndarray, settings: Settings, step_index: int) -> np.ndarray:
    """The batch is a function of `step_index`, so a checkpoint needs no data loader state."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, settings.sequence_length + 1)
    return windows[np.random.default_rng(step_index).integers(0, len(windows), settings.batch_size)]


def compute_loss(model: smollm2.SmolLM2, windows: jax.Array) -> jax.Array:
    logits = model(windows[:, :-1])
    return ox.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def compute_validation_loss(model: smollm2.SmolLM2, batches: list[np.ndarray]) -> float:
    return statistics.fmean(float(jax.jit(compute_loss)(model, batch)) for batch in batches)


def make_decay_mask(params: ox.Params) -> ox.Params:
    """Excludes the scales of the norms by name, because a stack of them has two dimensions."""
    return jax.tree.map_with_path(lambda path, _: "norm" not in jax.tree_util.keystr(path), params)


def make_optimizer(library, settings: Settings, **formats: str) -> ox.GradientTransformation:
    """Returns clipped AdamW from `library`, which is `optax` or `optax_ext`."""
    rate, steps = settings.learning_rate, settings.steps
    schedule = library.warmup_cosine_decay_schedule(rate / 10, rate, steps // 10, steps, rate / 10)
    adamw = library.adamw(schedule, weight_decay=0.01, mask=make_decay_mask, **formats)
    return library.chain(library.clip_by_global_norm(1.0), adamw)


def save_checkpoint(
    manager: ocp.CheckpointManager, step_count: int, model: nnx.Module, state: ox.OptState
) -> None:
    manager.save(step_count, args=ocp.args.StandardSave((model, state)))
    manager.wait_until_finished()  # The next step donates these arrays.


def validate_resume(directory: Path, settings: Settings, tokens: np.ndarray, resumes: bool) -> None:
    """Records a new run's settings in `directory`, or compares a resumed run's with the record."""
    path = directory / "settings.json"
    current = dataclasses.asdict(settings) | {"text_checksum": zlib.crc32(tokens)}
    if not resumes:
        path.write_text(json.dumps(current, indent=2))
    for name, saved in json.loads(path.read_text()).items():
        if current[name] != saved:
            raise ValueError(
                f"The checkpoint in {directory} has {name}={saved!r}, but this run has "
                f"{current[name]!r}. Use the same value, or another --output-directory."
            )


def get_peak_memory() -> int:
    """Returns the peak bytes in use on the accelerator, or on a CPU those of the process."""
    if device_statistics := jax.local_devices()[0].memory_stats():
        return device_statistics["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def finetune_model(
    optimizer_name: str,
    settings: Settings,
    output_directory: Path,
    text_path: Path | None = None,
    checkpoint_interval: int = 50,
    memory_limit: int | None = None,
) -> Result:
    """Trains from the last checkpoint in `output_directory`, if any, and exports the model."""
    model_directory = smollm2.resolve_model_directory(settings.model)
    tokens = load_tokens(model_directory, text_path)
    training_tokens, validation_batches = split_tokens(tokens, settings)
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(
        output_directory.absolute() / "checkpoints", options=options
    ) as manager:
        first_step = manager.latest_step() or 0
        validate_resume(output_directory, settings, tokens, resumes=first_step > 0)
        if optimizer_name == "optax_ext":
            model = smollm2.load_model(model_directory, jnp.bfloat16)
            tx = make_optimizer(ox, settings, moments="8bit", weights="residual")
            step = ox.make_train_step(compute_loss, tx, memory_limit=memory_limit)
        else:
            model = smollm2.load_model(model_directory, jnp.float32)
            tx = make_optimizer(optax, settings)
            step = make_ordinary_step(compute_loss, tx)
        initial_loss = compute_validation_loss(model, validation_batches)
        state = tx.init(model)
        if first_step:
            # Only the shapes and shardings are kept, so that the device never holds two states.
            target = jax.tree.map(ocp.utils.to_shape_dtype_struct, (model, state))
            del model, state
            model, state = manager.restore(first_step, args=ocp.args.StandardRestore(target))

        durations = []
        step_indices = range(first_step, settings.steps)
        with tqdm(step_indices, optimizer_name, settings.steps, initial=first_step) as progress:
            for step_index in progress:
                batch = sample_batch(training_tokens, settings, step_index)
                start_time = time.perf_counter()
                model, state, loss = jax.block_until_ready(step(model, state, batch))
                durations.append(time.perf_counter() - start_time)
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
                if (step_index + 1) % checkpoint_interval == 0 or step_index + 1 == settings.steps:
                    save_checkpoint(manager, step_index + 1, model, state)

    # The first step includes compilation.
    step_duration = statistics.median(durations[1:] or [float("nan")])
    result = Result(
        sum(leaf.nbytes for leaf in jax.tree.leaves((model, state))) / ox.tree.size(model),
        initial_loss,
        compute_validation_loss(model, validation_batches),
        settings.batch_size * settings.sequence_length / step_duration,
        get_peak_memory(),
    )
    smollm2.export_model(model, model_directory, output_directory / "model")
    return result


def format_results(results: dict[str, Result]) -> str:
    header = (
        f"{'':20}{'bytes a parameter':>18}{'validation loss':>18}{'tokens/s':>10}{'peak GiB':>10}"
    )
    rows = [
        f"{OPTIMIZER_LABELS[name]:20}{result.bytes_per_parameter:18.2f}"
        f"{result.initial_loss:9.3f} -> {result.final_loss:.3f}"
        f"{result.tokens_per_second:10.0f}{result.peak_memory / 2**30:10.2f}"
        for name, result in results.items()
    ]
    return "\n".join([header, *rows])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    defaults = dataclasses.asdict(Settings())
    for name, default in (defaults | {"checkpoint_interval": 50}).items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=type(default), default=default, help=f"default: {default}")
    parser.add_argument("--text", type=Path, help="UTF-8 file; default: Python's reference")
    parser.add_argument("--output-directory", type=Path, default=Path("build/smollm2"))
    parser.add_argument("--memory-limit", type=int, help="make_train_step's limit, in bytes")
    parser.add_argument("--only", choices=OPTIMIZER_LABELS, help="run only this optimizer")
    options = parser.parse_args(arguments)
    for name in ("steps", "batch_size", "sequence_length", "learning_rate", "checkpoint_interval"):
        if not (value := getattr(options, name)) > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, got {value}")
    if options.text and not options.text.is_file():
        parser.error(f"--text must be an existing file, got {options.text}")

    settings = Settings(**{name: getattr(options, name) for name in defaults})
    results = {}
    for name in [options.only] if options.only else OPTIMIZER_LABELS:
        directory = options.output_directory / name
        # Peak memory is recorded per process, so each optimizer runs in a new one.
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            results[name] = pool.submit(
                finetune_model,
                name,
                settings,
                directory,
                options.text,
                options.checkpoint_interval,
                options.memory_limit,
            ).result()
        print(f"Exported {directory / 'model'}", flush=True)
    print(format_results(results))


if __name__ == "__main__":
    main()
