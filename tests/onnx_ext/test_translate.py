"""Each primitive that the translator knows gives JAX's result in ONNX Runtime."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from onnx import helper

from optax_ext.onnx._export.builder import GraphBuilder, get_element_type
from optax_ext.onnx._export.step import OPSET
from optax_ext.onnx._export.translate import translate_function
from tests.onnx_ext.graphs import (
    assert_all_close,
    make_runtime_function,
    sample_normal,
)


def export_to_runtime(function, x):
    graph = GraphBuilder()
    results = jax.tree.leaves(jax.eval_shape(function, x))
    for index, name in enumerate(translate_function(graph, function, [x], ["x"])):
        graph.add_alias(name, f"y{index}")
    names = ["x", *(f"y{index}" for index in range(len(results)))]
    declared, *outputs = (
        helper.make_tensor_value_info(name, get_element_type(value.dtype), value.shape)
        for name, value in zip(names, [x, *results], strict=True)
    )
    model = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "function", [declared], outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    onnx.checker.check_model(model, full_check=True)
    return make_runtime_function(model)


def to_integers(x):
    return (10 * x).astype(jnp.int32)


FUNCTIONS = {
    "unary": lambda x: [
        f(x)
        for f in (lax.neg, lax.sign, lax.ceil, lax.floor, lax.sin, lax.cos, lax.erf, lax.logistic)
    ],
    "roots": lambda x: [f(abs(x)) for f in (lax.sqrt, lax.rsqrt, lax.log, lax.exp2, lax.square)],
    "powers": lambda x: [x**3, x**-2, x**0, 0.9 ** to_integers(x), abs(x) ** x],
    "comparisons": lambda x: [
        f(to_integers(x), to_integers(x[0, 0, 0])) for f in (lax.lt, lax.le, lax.gt, lax.ge, lax.ne)
    ],
    "logic": lambda x: [(x > 0) ^ (x < 1), (x > 0) & ~(x > 1), jnp.isfinite(jnp.log(x))],
    "integers": lambda x: [
        to_integers(x) // 3,
        to_integers(x) % 3,
        lax.clamp(-2, to_integers(x), 3),
    ],
    "choices": lambda x: [
        jnp.where(x > 0, x > 1, x < -1),
        lax.select_n(abs(to_integers(x)) % 3, x, -x, 2 * x),
        lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
        lax.switch(to_integers(x.max()), [jnp.sin, jnp.cos, jnp.exp], x),
    ],
    "shapes": lambda x: [
        x.transpose(2, 0, 1)[1:, :, ::2],
        x[1],
        lax.reshape(x, (4, 6), (2, 0, 1)),
        jnp.stack([x, -x], 1),
        jnp.concatenate([x, x], 2),
        lax.broadcast_in_dim(x[0], (3, 5, 4), (0, 2)),
        x[:0].reshape(3, 0),
    ],
    "reductions": lambda x: [
        *(f(x, (0, 2)) for f in (jnp.sum, jnp.max, jnp.min, jnp.prod, jnp.mean)),
        jnp.any(x > 1, 0),
        jnp.all(x > -1, 1),
        lax.reduce_sum(x, ()),
        lax.reduce(x, np.float32(0), lambda a, b: a - (-b), (1,)),
        lax.reduce(x, np.float32(0), jnp.hypot, (0, 2)),
        lax.reduce(x[:0], np.float32(1), lambda a, b: a * b, (0,)),
    ],
    "products": lambda x: [
        jnp.einsum("...i,...i->...", x, x),
        jnp.einsum("abc,dbe->bacde", x, x),
        jnp.vdot(x, x),
        jnp.dot(x.sum(), x.max()),
    ],
    "trigonometry": lambda x: [
        *(f(x / 4) for f in (lax.tan, lax.asin, lax.acos, lax.atan, lax.sinh, lax.cosh, lax.atanh)),
        lax.asinh(x),
        lax.acosh(1 + abs(x)),
        jnp.arctan2(jnp.round(x), jnp.round(x[::-1]) + 0.25),
    ],
    "rounding": lambda x: [jnp.round(jnp.floor(4 * x) / 2), lax.round(jnp.floor(4 * x) / 2)],
    "other elementwise": lambda x: [jnp.cbrt(x), jnp.log2(abs(x)), jnp.copysign(x, x[::-1])],
    "prefix scans": lambda x: [
        f(x, axis, reverse)
        for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
        for axis, reverse in [(1, False), (2, True)]
    ],
    "indices": lambda x: [
        lax.broadcasted_iota(np.float32, (2, 3), 1),
        jnp.arange(5, dtype=np.uint32),
        jnp.argmax(jnp.round(x), 1),
        jnp.argmin(jnp.log(x), 2),
        x[0, to_integers(x[0, 0, 0])],
        lax.dynamic_slice(x, (0, to_integers(x.max()), 1), (1, 2, 2)),
    ],
    "layouts": lambda x: [
        jnp.flip(x, (0, 2)),
        jnp.tile(x, (2, 1, 2)),
        lax.pad(x, np.float32(7), [(1, 0, 0), (-1, 2, 1), (2, -1, 0)]),
        *jnp.split(x, [1], 2),
        *jnp.unstack(x, axis=1),
    ],
    "variadic reduction": lambda x: lax.reduce(
        (x, -x), (np.float32(0), np.float32(1)), lambda a, b: (a[0] + b[0], a[1] * b[1]), (1,)
    ),
    "checkpoint": lambda x: [jax.checkpoint(jnp.sin)(x)],
    "calls": lambda x: [jax.nn.relu(x), jax.jit(lambda y: y + sample_normal(*x.shape))(x)],
    "markers": lambda x: [*lax.optimization_barrier((x, -x)), lax.stop_gradient(x), x.copy()],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_primitives_give_jaxs_results(name):
    x = sample_normal(2, 3, 4)
    with jax.numpy_dtype_promotion("standard"):
        assert_all_close(export_to_runtime(FUNCTIONS[name], x)(x), jax.jit(FUNCTIONS[name])(x))


# The primitives that JAX 0.12 adds: the arguments of each, and its float64 reference.
NEW_PRIMITIVES = {
    "acospi": (lambda x: [x / 4], lambda x: np.arccos(x / 4) / np.pi),
    "asinpi": (lambda x: [x / 4], lambda x: np.arcsin(x / 4) / np.pi),
    "atan2pi": (lambda x: [x, 1 - x], lambda x: np.arctan2(x, 1 - x) / np.pi),
    "atanpi": (lambda x: [x], lambda x: np.arctan(x) / np.pi),
    "cospi": (lambda x: [x], lambda x: np.cos(np.pi * x)),
    "exp2m1": (lambda x: [x], lambda x: 2**x - 1),
    "fma": (lambda x: [x, x, -(x * x)], lambda x: x * x - np.float32(x * x)),
    "fmuladd": (lambda x: [x, x, x], lambda x: x * x + x),
    "log2": (lambda x: [abs(x)], lambda x: np.log2(abs(x))),
    "log2p1": (lambda x: [abs(x)], lambda x: np.log2(1 + abs(x))),
    "one_minus_square": (lambda x: [x], lambda x: 1 - x * x),
    "polynomial": (lambda x: [x, [1.0, 2.0, 3.0]], lambda x: 1 + 2 * x + 3 * x * x),
    "sinpi": (lambda x: [x], lambda x: np.sin(np.pi * x)),
    "tanpi": (lambda x: [x], lambda x: np.tan(np.pi * x)),
}


@pytest.mark.parametrize("name", [name for name in NEW_PRIMITIVES if hasattr(lax, name)])
def test_new_primitive_matches_its_float64_reference(name):
    (make_arguments, reference), x = NEW_PRIMITIVES[name], sample_normal(24)
    actual = export_to_runtime(lambda x: getattr(lax, name)(*make_arguments(x)), x)(x)
    assert_all_close(actual, [reference(np.float64(x))], atol=0)


def test_log2_is_exact_at_powers_of_two():
    exponents = np.arange(-126, 128)
    x = np.float32(2.0**exponents)
    log2 = getattr(lax, "log2", None) or pytest.skip("This JAX has no log2 primitive.")
    np.testing.assert_array_equal(export_to_runtime(log2, x)(x)[0], exponents)


def apply_integer_primitives(x):
    a, b = x
    shift = b % 40
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.lt, lax.mulhi]
    binary += [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
    reductions = [lax.reduce_sum, lax.reduce_prod, lax.reduce_max, lax.reduce_min]
    reductions += [lax.reduce_and, lax.reduce_or, lax.reduce_xor]
    as_bytes = lax.bitcast_convert_type(a, np.uint8)
    return [
        *(f(a) for f in (lax.neg, lax.bitwise_not, lax.population_count, lax.clz)),
        *(f(a, b) for f in binary),
        *(f(a, shift) for f in (lax.shift_left, lax.shift_right_logical)),
        lax.shift_right_arithmetic(a, shift),
        *(f(x, [0]) for f in reductions),
        lax.reduce_sum(x, [0, 1]),
        jnp.where(a < b, a, b),
        jnp.maximum(a < b, a > 0),
        (3 * a.astype(np.float32)).astype(x.dtype),
        as_bytes,
        lax.bitcast_convert_type(as_bytes, x.dtype),
    ]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8, np.uint16])
def test_integer_and_bit_primitives_equal_jax(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (2, 500), dtype)
    x[:, :25] = np.reshape(np.meshgrid(*[[limits.min, limits.max, 0, 1, ~dtype(0)]] * 2), (2, 25))
    outputs = (
        export_to_runtime(apply_integer_primitives, x)(x),
        jax.jit(apply_integer_primitives)(x),
    )
    for index, (actual, expected) in enumerate(zip(*outputs, strict=True)):
        np.testing.assert_array_equal(actual, expected, f"output {index}", strict=True)


def test_float_bit_primitives_are_exact():
    x = np.random.default_rng(0).integers(0, 2**32, 5000, np.uint32).view(np.float32)
    x[:8] = [0.0, -0.0, np.inf, -np.inf, 1e-45, -1e-39, 1.00390625, np.finfo(np.float32).max]
    x[np.isnan(x)] = np.nan

    def reduce_precisions(x):
        return [lax.reduce_precision(x, *bit_counts) for bit_counts in [(8, 7), (5, 10), (8, 23)]]

    def apply_primitives(x):
        bits = lax.bitcast_convert_type(x, np.uint32)
        decoded = lax.bitcast_convert_type(bits, np.float32)
        return bits, decoded, jnp.nextafter(x, np.float32(1)), *reduce_precisions(x)

    expected = x, x, np.nextafter(x, np.float32(1)), *jax.jit(reduce_precisions)(x)
    for actual, value in zip(export_to_runtime(apply_primitives, x)(x), expected, strict=True):
        is_number = ~np.isnan(value)
        assert np.isnan(actual.view(np.float32)[~is_number]).all()
        expected_bits = np.asarray(value).view(np.uint32)
        np.testing.assert_array_equal(actual.view(np.uint32)[is_number], expected_bits[is_number])


@pytest.fixture(scope="module")
def expm1_and_log1p():
    return export_to_runtime(lambda x: (jnp.expm1(x), jnp.log1p(x)), np.float32(0))


@settings(max_examples=100)
@given(exponent=st.floats(-30, -0.01), sign=st.sampled_from([-1, 1]))
def test_expm1_and_log1p_keep_their_precision_near_zero(expm1_and_log1p, exponent, sign):
    x = np.float32(sign * 10**exponent)
    assert_all_close(expm1_and_log1p(x), [np.expm1(float(x)), np.log1p(float(x))], 1e-6, 0)


def test_expm1_and_log1p_reach_their_limits(expm1_and_log1p):
    assert expm1_and_log1p(np.float32(-np.inf))[0] == -1
    assert expm1_and_log1p(np.float32(-1))[1] == -np.inf
    assert expm1_and_log1p(np.float32(np.inf)) == [np.inf, np.inf]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (jnp.sort, "'sort'"),
        (lambda x: x.astype(jnp.bfloat16), "'convert_element_type' on bfloat16"),
        (lambda x: lax.fori_loop(0, 3, lambda _, y: y * y, x), "'scan'"),
        (lambda x: (jax.debug.callback(print, x), x)[1], "'debug_callback'"),
    ],
)
def test_what_has_no_translation_is_rejected_by_name(function, cause):
    with pytest.raises(ValueError, match=cause):
        export_to_runtime(function, sample_normal(3))
