"""One update stays short enough to read: the limits are those of `docs/architecture.md`."""

import pathlib
import sys
import traceback

import jax
import jax.numpy as jnp

import optax_ext as ox

PACKAGE_DIRECTORY = str(pathlib.Path(ox.__file__).parent)


def is_named_package_function(code):
    is_named = not code.co_name.startswith(("<", "__annotate__"))
    return is_named and code.co_filename.startswith(PACKAGE_DIRECTORY)


def test_the_call_path_of_a_4_byte_adamw_update():
    tx = ox.adamw(1e-3, moments="8bit", weights="stochastic")
    params = {"w": jnp.ones((256, 256), "bfloat16")}
    state, functions, depths = tx.init(params), set(), []

    def record_call(frame, event, _):
        if event == "call" and is_named_package_function(frame.f_code):
            functions.add(frame.f_code)
            stack = traceback.walk_stack(frame)
            depths.append(sum(is_named_package_function(x.f_code) for x, _ in stack))

    jax.clear_caches()
    sys.setprofile(record_call)
    try:
        jax.eval_shape(tx.update, params, state, params)
    finally:
        sys.setprofile(None)
    assert {"Adam.compute_direction", "GpuBackend.map_leaves", "CpuBackend.map_leaves"} <= {
        code.co_qualname for code in functions
    }
    assert len(functions) <= 100
    assert len({code.co_filename for code in functions}) <= 20
    assert max(depths) <= 12
