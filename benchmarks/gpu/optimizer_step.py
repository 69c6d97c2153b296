"""Counts for the optimizer step alone, in the user's own `jit` with donation."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

import optax_ext as ox
from benchmarks import optimizers, trees
from benchmarks.gpu import h100, hlo
from benchmarks.optimizers import FORMATS, OPTIMIZERS

DEVICE_COUNT = 8
TREES = {
    "leaf": {"weight": (4096, 11008)},
    "large80": dict(list(trees.TREES["llama1b-matrices"].items())[:80]),
    "llama1b": trees.TREES["llama1b"],
    "small450": trees.cycle_shapes(450, *trees.LORA_SHAPES),
    "separate": trees.TREES["llama1b-matrices"],
    "stacked": trees.TREES["llama1b-stacked"],
}
Cells = dict[str, str]


class Case(NamedTuple):
    tree: str
    optimizer: str
    format_name: str = "float32"
    library: ModuleType = ox

    @property
    def name(self) -> str:
        prefix = "optax" if self.library is optax else "ox"
        return f"{self.optimizer}/{prefix}-{self.format_name}"

    @property
    def reference(self) -> "Case":
        return Case(self.tree, optimizers.get_reference_name(self.optimizer), library=optax)

    @property
    def parameter_count(self) -> int:
        return trees.count_parameters(TREES[self.tree])

    def create_step(self) -> tuple[jax.stages.Wrapped, tuple]:
        """Returns the jitted step and its abstract arguments."""
        stacked = self.tree == "stacked"
        tx = optimizers.create_optimizer(self.optimizer, self.library, self.format_name, stacked)
        params = trees.create_abstract_tree(TREES[self.tree], FORMATS[self.format_name].dtype)
        step = optimizers.jit_step(optimizers.apply_gradients, tx)
        return step, (params, jax.eval_shape(tx.init, params), params)

    def lower_step(self) -> jax.stages.Lowered:
        step, arguments = self.create_step()
        return h100.lower_step(step, *arguments)


def measure_leaf(case: Case) -> Cells:
    compiled, ptx_modules = h100.compile_to_ptx(case.lower_step())
    module = hlo.parse_module(compiled.as_text())
    cells = _format_memory_counts(case, compiled, module)
    # With a reduction there are several passes, and one kernel's count would be misleading.
    large_kernels = [
        kernel
        for kernel in hlo.get_kernels(module)
        if hlo.count_accessed_bytes(module, kernel) >= case.parameter_count
    ]
    if len(large_kernels) == 1 and large_kernels[0].opcode == "fusion":
        output_bytes = sum(x.byte_count for x in large_kernels[0].outputs)
        count = h100.count_instructions(ptx_modules, output_bytes / case.parameter_count)
        cells |= {"Instructions an element": f"{count.total:.1f}", "ALU": f"{count.alu:.1f}"}
    return cells


def measure_kernels(case: Case) -> Cells:
    compiled, ptx_modules = h100.compile_to_ptx(case.lower_step())
    module, shapes = hlo.parse_module(compiled.as_text()), TREES[case.tree]
    return _format_memory_counts(case, compiled, module) | {
        "Most leaves in one kernel": str(hlo.count_merged_leaves(module, len(shapes))),
        "Compiled kernels": str(h100.count_compiled_kernels(ptx_modules)),
        "Leaf shapes": str(len(set(shapes.values()))),
    }


def measure_traffic(case: Case) -> Cells:
    compiled = h100.compile_step(case.lower_step())
    return _format_memory_counts(case, compiled, hlo.parse_module(compiled.as_text()))


def measure_compile_time(case: Case) -> Cells:
    _warm_up_compiler()
    trace_seconds, compile_seconds, temporary_bytes = _time_compilation(case)
    reference_seconds = sum(_time_compilation(case.reference)[:2])
    return {
        "Trace, CPU s": f"{trace_seconds:.1f}",
        "Compile, CPU s": f"{compile_seconds:.1f}",
        "Optax, both": f"{reference_seconds:.1f}",
        "Ratio": f"{(trace_seconds + compile_seconds) / reference_seconds:.1f}x",
        "Temporaries": f"{temporary_bytes / case.parameter_count:.2f}",
    }


def measure_flops(case: Case) -> Cells:
    flops, temporary_bytes = _count_flops(case)
    return {f"TFLOP, {dtype}": f"{count / 1e12:.2f}" for dtype, count in flops.items()} | {
        "PyTorch's algorithm, TFLOP": f"{_count_torch_muon_flops(TREES[case.tree]) / 1e12:.2f}",
        "Temporaries": f"{temporary_bytes / case.parameter_count:.2f}",
    }


def measure_sharded_flops(case: Case, fsdp: bool) -> Cells:
    """With `fsdp`, the rows of each matrix are sharded. Otherwise all arrays are replicated."""
    mesh = h100.create_mesh(DEVICE_COUNT)
    leaf_shapes = set(TREES[case.tree].values())

    def shard_array(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        axes = [*[None] * (x.ndim - 2), "data"] if fsdp and x.shape in leaf_shapes else []
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    step, arguments = case.create_step()
    with jax.set_mesh(mesh):
        compiled = h100.compile_step(step.lower(*jax.tree.map(shard_array, arguments)))
    sharded = hlo.count_matmul_flops(hlo.parse_module(compiled.as_text())).total()
    unsharded = _count_flops(case)[0].total()
    return {
        "TFLOP on 1 device": f"{unsharded / 1e12:.2f}",
        f"TFLOP on each of {DEVICE_COUNT}": f"{sharded / 1e12:.2f}",
        "Reduction": f"{unsharded / sharded:.1f}x",
    }


def list_rows() -> Iterator[tuple[str, Callable[[], Cells]]]:
    """Yields the name of each row, and a function that measures it."""
    elementwise = [name for name, x in OPTIMIZERS.items() if not x.matrices_only]
    muon = [name for name in OPTIMIZERS if name not in elementwise]
    sections = [
        ("leaf", measure_leaf, "leaf", elementwise),
        ("kernels", measure_kernels, "large80", elementwise),
        ("traffic", measure_traffic, "llama1b", elementwise),
        ("compile-large", measure_compile_time, "large80", list(OPTIMIZERS)),
        ("compile-small", measure_compile_time, "small450", elementwise),
    ]
    for tree in ("separate", "stacked"):
        sections.append((f"flops-{tree}", measure_flops, tree, muon))
        for layout, fsdp in (("replicated", False), ("fsdp", True)):
            measure = functools.partial(measure_sharded_flops, fsdp=fsdp)
            sections.append((f"{layout}-{tree}", measure, tree, muon))
    for section, measure, tree, names in sections:
        for name in names:
            cases = [Case(tree, name, format_name) for format_name in OPTIMIZERS[name].formats]
            if not OPTIMIZERS[name].reference:
                cases.append(cases[0].reference)
            for case in cases:
                yield f"{section}/{case.name}", functools.partial(measure, case)


def _format_memory_counts(case: Case, compiled: jax.stages.Compiled, module: hlo.Module) -> Cells:
    bytes_moved = hlo.count_bytes_moved(module)
    temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
    return {
        "Launches": str(len(hlo.get_kernels(module))),
        "Bytes moved": f"{bytes_moved / case.parameter_count:.1f}" if bytes_moved else "",
        "Temporaries": f"{temporary_bytes / case.parameter_count:.2f}",
    }


@functools.cache
def _warm_up_compiler() -> None:
    h100.compile_step(Case("leaf", "adamw", library=optax).lower_step())


@functools.cache
def _time_compilation(case: Case) -> tuple[float, float, int]:
    """Returns the CPU seconds of tracing and of compiling, and the bytes of temporaries."""
    jax.clear_caches()
    step, arguments = case.create_step()
    # Unlike wall time, process time is nearly independent of the machine's load and core count.
    start_time = time.process_time()
    lowered = h100.lower_step(step, *arguments)
    lowered_time = time.process_time()
    memory = h100.compile_step(lowered).memory_analysis()
    return lowered_time - start_time, time.process_time() - lowered_time, memory.temp_size_in_bytes


@functools.cache
def _count_flops(case: Case) -> tuple[Counter[str], int]:
    """Returns the FLOPs by dtype on one device, and the bytes of temporaries."""
    compiled = h100.compile_step(case.lower_step())
    flops = hlo.count_matmul_flops(hlo.parse_module(compiled.as_text()))
    return flops, compiled.memory_analysis().temp_size_in_bytes


def _count_torch_muon_flops(shapes: trees.Shapes) -> int:
    """`torch.optim.Muon` runs 5 iterations of 4mn² + 2n³ FLOPs on an m x n matrix with m >= n."""
    sizes = ((math.prod(x[:-2]), max(x[-2:]), min(x[-2:])) for x in shapes.values())
    return sum(5 * count * (4 * m * n**2 + 2 * n**3) for count, m, n in sizes)
