"""Compares a compiled step's peak memory with a limit."""

import contextlib
import math
from collections.abc import Callable, Iterable

import jax


def get_device_memory_limit(shardings: Iterable[jax.sharding.Sharding | None]) -> float:
    """Returns the bytes that JAX may allocate on a device of `shardings`, or on the default one.

    The result is infinite for a device that reports no limit, such as a CPU.
    """
    concrete = (
        x
        for x in shardings
        if x and not isinstance(getattr(x, "mesh", 0), jax.sharding.AbstractMesh)
    )
    devices = (device for sharding in concrete for device in sharding.addressable_devices)
    device = next(devices, None) or jax.local_devices()[0]
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # A compile-only device has no allocator.
        return (device.memory_stats() or {}).get("bytes_limit", math.inf)
    return math.inf


def fits_in_memory(lower: Callable[[], jax.stages.Lowered], memory_limit: float) -> bool:
    """Whether the step that `lower` returns needs at most `memory_limit` bytes on each device.

    JAX caches the executable, so a step that fits is not compiled again when it is called.
    """
    if memory_limit == math.inf:
        return True
    # Inside `shard_map`, the step cannot be compiled without its caller.
    if memory_limit == 0 or jax.sharding.get_abstract_mesh().manual_axes:
        return False
    try:
        memory = lower().compile().memory_analysis()
    except Exception:  # Out of memory, or an error that tracing the two-pass step raises again.
        return False
    if memory is None:
        return False
    buffers = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return buffers - memory.alias_size_in_bytes + memory.temp_size_in_bytes <= memory_limit
