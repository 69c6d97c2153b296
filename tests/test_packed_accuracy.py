"""The packed formats follow float32 Optax on streams of random gradients."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from benchmarks import streams
from benchmarks.streams import ONE_IN_10000, WEAK_SIGNAL, compare_optimizers, create_optimizers
from tests import helpers

pytestmark = pytest.mark.usefixtures("optimized")
parametrize_packed_formats = pytest.mark.parametrize("moments", ["16bit", "8bit"])
# With one type for `drop_at`, each optimizer compiles once for all streams.
STREAMS = {name: x._replace(drop_at=float(x.drop_at)) for name, x in streams.STREAMS.items()}
SCALES = {"16bit": (1e-15, 1e15), "8bit": (1e-9, 1e8)}


def rescale_stream(stream, scale):
    """`stream`, with the standard deviation of its most extreme elements at `scale`."""
    return stream._replace(std=scale / stream.outlier if scale > 1 else scale)


def assert_matches_reference(txs, moments, rescale=lambda stream: stream):
    for name, stream in STREAMS.items():
        result = compare_optimizers(*txs, rescale(stream))
        limit = 0.01 if moments == "16bit" else 0.10 if name == "drift" else 0.30
        assert result.distance <= limit, name
        assert result.largest_step <= 2, name
        assert result.mean_distance == pytest.approx(1, abs=0.05), name
    for stream in (WEAK_SIGNAL, ONE_IN_10000):
        result = compare_optimizers(*txs, rescale(stream))
        assert result.largest_step <= 2
        assert result.mean_position == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("name", "b2", "moments", "scale_index"),
    [
        *(("adam", 0.999, moments, 0) for moments in SCALES),
        *(("adam", 0.95, moments, 1) for moments in SCALES),
        *(("adamax", 0.999, moments, 1) for moments in SCALES),
        *(("adamax", 0.95, moments, 0) for moments in SCALES),
        # LAMB stores the same moments as Adam.
        ("lamb", 0.999, "8bit", 0),
        ("lamb", 0.95, "16bit", 1),
    ],
)
def test_streams_at_their_own_and_at_an_extreme_scale(name, b2, moments, scale_index):
    txs, scale = create_optimizers(name, moments, b2=b2), SCALES[moments][scale_index]
    assert_matches_reference(txs, moments)
    assert_matches_reference(txs, moments, functools.partial(rescale_stream, scale=scale))


@parametrize_packed_formats
@pytest.mark.parametrize(
    "settings",
    [
        *({"b1": b1} for b1 in (0.0, 0.5, 0.95, 0.99, optax.linear_schedule(0.95, 0.5, 1000))),
        *({"b2": b2} for b2 in (0.9, 0.9999)),
        {"nesterov": True},
    ],
    ids=lambda settings: " ".join(f"{k}={getattr(v, '__name__', v)}" for k, v in settings.items()),
)
def test_other_settings(settings, moments):
    assert_matches_reference(create_optimizers("adam", moments, **settings), moments)


def test_tiny_eps_in_16bit():
    assert_matches_reference(
        create_optimizers("adam", "16bit", eps=1e-15), "16bit", lambda s: rescale_stream(s, 1e-14)
    )


def test_8bit_stays_within_its_documented_distance():
    txs = create_optimizers("adam", "8bit")
    assert max(compare_optimizers(*txs, stream).distance for stream in STREAMS.values()) < 0.16


@pytest.mark.parametrize(
    ("moments", "settings", "suggested_format"),
    [
        ("8bit", {"eps": 1e-15}, "16bit"),
        ("8bit", {"b1": 0.999}, "16bit"),
        ("8bit", {"b1": 0.9, "b2": 0.82}, "16bit"),
        ("8bit", {"b1": 0.99, "b2": 0.9}, "32bit"),
        ("16bit", {"b1": 0.99, "b2": 0.9}, "32bit"),
    ],
)
def test_unsupported_settings_suggest_another_format(moments, settings, suggested_format):
    with pytest.raises(ValueError, match=f'Use moments="{suggested_format}"'):
        ox.adam(1e-3, moments=moments, **settings)
    with pytest.raises(ValueError, match=f'Use moments="{suggested_format}"'):
        optax.inject_hyperparams(ox.adam)(1e-3, moments=moments, **settings).init(jnp.ones(2))
    assert (
        compare_optimizers(
            *create_optimizers("adam", suggested_format, **settings), STREAMS["steady"]
        ).distance
        < 0.05
    )


@pytest.mark.parametrize(
    ("name", "settings", "limit"),
    [
        ("amsgrad", {}, 0.01),
        ("sgd", {"momentum": 0.9}, 0.01),
        ("adagrad", {}, 0.03),
        ("lion", {}, 0.1),
    ],
)
def test_the_other_optimizers_in_16bit(name, settings, limit):
    txs = create_optimizers(name, "16bit", **settings)
    for stream in (STREAMS["steady"], STREAMS["drift"], STREAMS["drop"]._replace(std=1.0)):
        result = compare_optimizers(*txs, stream)
        assert result.distance < limit
        assert result.mean_distance == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("shape", [(4096,), (4096, 1), (64, 64), (8, 8, 8, 8)])
def test_leaves_and_elements_round_independently_and_without_bias(shape):
    tx = ox.adam(1e-3, moments="8bit", weights="stochastic")
    params = {name: jnp.full(shape, 0.75, jnp.bfloat16) for name in "ab"}
    updates, state = tx.update(params, tx.init(params), params)
    assert helpers.compute_mean(updates) == pytest.approx(-1e-3, rel=0.05)
    assert np.mean(updates["a"] != updates["b"]) > 0.1
    assert np.mean(state.adam_8bit["a"] != state.adam_8bit["b"]) > 0.1
