"""LSTM, GRU and RNN, each as a cell function that `lax.scan` applies to every time step."""

from collections.abc import Callable, Sequence
from typing import Literal, NotRequired, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext.onnx._operators.tensors import Tensor

Activation = Callable[[Array], Array]
State = tuple[Array, ...]
# Takes the direction index, its activations, the state and the input's projection onto the gates.
Cell = Callable[[int, Sequence[Activation], State, Array], State]

# Each activation, and the defaults of the alpha and beta that it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1, 0)),
    "elu": (jax.nn.elu, (1,)),
    "hardsigmoid": (lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "leakyrelu": (jax.nn.leaky_relu, (0.01,)),
    "relu": (jax.nn.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * jnp.tanh(beta * x), (1, 1)),
    "sigmoid": (jax.nn.sigmoid, ()),
    "softplus": (jax.nn.softplus, ()),
    "softsign": (jax.nn.soft_sign, ()),
    "tanh": (jnp.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: jnp.where(x > alpha, x, 0), (1,)),
}


class RecurrentOptions(TypedDict):
    """The attributes that the three operators share."""

    direction: Literal["forward", "reverse", "bidirectional"]
    layout: int
    activations: NotRequired[Sequence[str]]
    activation_alpha: NotRequired[Sequence[float]]
    activation_beta: NotRequired[Sequence[float]]
    clip: NotRequired[float]
    hidden_size: NotRequired[int]


def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int,
    **options: Unpack[RecurrentOptions],
) -> State:
    def apply_cell(d: int, activations: Sequence[Activation], state: State, gates: Array) -> State:
        (gate, candidate, output), (h, c) = activations, state
        i, o, f, g = jnp.split(gates + h @ r[d].T + _get_recurrent_bias(b, d), 4, -1)
        if peepholes is not None:
            peep_i, peep_o, peep_f = peepholes[d].reshape(3, -1)
            i, f = i + peep_i * c, f + peep_f * c
        c = (1 - gate(i) if input_forget else gate(f)) * c + gate(i) * candidate(g)
        return gate(o if peepholes is None else o + peep_o * c) * output(c), c

    activations = _make_activations(["sigmoid", "tanh", "tanh"], options)
    return _scan_sequence(
        apply_cell, activations, x, w, r, b, lengths, [initial_h, initial_c], options
    )


def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int,
    **options: Unpack[RecurrentOptions],
) -> State:
    def apply_cell(d: int, activations: Sequence[Activation], state: State, gates: Array) -> State:
        (gate, candidate), (h,) = activations, state
        z_x, reset_x, n_x = jnp.split(gates, 3, -1)
        z_h, reset_h, n_h = jnp.split(h @ r[d].T + _get_recurrent_bias(b, d), 3, -1)
        z, reset, size = gate(z_x + z_h), gate(reset_x + reset_h), h.shape[-1]
        if linear_before_reset:
            n_h = reset * n_h
        else:
            n_h = (reset * h) @ r[d, -size:].T + (0 if b is None else b[d, -size:])
        return ((1 - z) * candidate(n_x + n_h) + z * h,)

    activations = _make_activations(["sigmoid", "tanh"], options)
    return _scan_sequence(apply_cell, activations, x, w, r, b, lengths, [initial_h], options)


def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **options: Unpack[RecurrentOptions],
) -> State:
    def apply_cell(d: int, activations: Sequence[Activation], state: State, gates: Array) -> State:
        return (activations[0](gates + state[0] @ r[d].T + _get_recurrent_bias(b, d)),)

    return _scan_sequence(
        apply_cell, _make_activations(["tanh"], options), x, w, r, b, lengths, [initial_h], options
    )


def _get_recurrent_bias(b: Tensor | None, direction: int) -> Tensor | int:
    return 0 if b is None else b[direction, b.shape[1] // 2 :]


def _make_activations(defaults: list[str], options: RecurrentOptions) -> list[list[Activation]]:
    """Returns the activations of each direction."""
    settings = iter(options.get("activation_alpha", ())), iter(options.get("activation_beta", ()))

    def make_activation(index: int, name: str) -> Activation:
        function, default_values = ACTIVATIONS[name.lower()]
        arguments = [
            next(values, value) for values, value in zip(settings, default_values, strict=False)
        ]
        # The clipping is for the gates, so the LSTM's third activation, of the cell, has none.
        bound = options.get("clip") if index % len(defaults) < 2 else None
        return lambda x: function(x if bound is None else jnp.clip(x, -bound, bound), *arguments)

    built = [
        make_activation(*entry) for entry in enumerate(options.get("activations", defaults * 2))
    ]
    return [built[: len(defaults)], built[len(defaults) :]]


def _scan_sequence(
    apply_cell: Cell,
    activations: Sequence[Sequence[Activation]],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    options: RecurrentOptions,
) -> State:
    """Returns the hidden state at every step, and then each part of the last state."""
    if options["layout"]:
        x, *initial = x.swapaxes(0, 1), *(s if s is None else s.swapaxes(0, 1) for s in initial)
    dtype, shape = jnp.result_type(x, w, r), (x.shape[1], r.shape[-1])

    def run_direction(d: int, reverse: bool) -> State:
        def take_step(state: State, step_inputs: tuple[Array, Array]) -> tuple[State, Array]:
            time, gates = step_inputs
            new = tuple(part.astype(dtype) for part in apply_cell(d, activations[d], state, gates))
            if lengths is None:
                return new, new[0]
            is_active = (time < lengths)[:, None]
            masked = tuple(jnp.where(is_active, *pair) for pair in zip(new, state, strict=True))
            return masked, jnp.where(is_active, new[0], 0)

        # The input projection is independent of the state, so one product covers all steps.
        gates = jnp.matmul(x, w[d].T) + (0 if b is None else b[d, : b.shape[1] // 2])
        start = tuple(jnp.full(shape, 0 if s is None else s[d], dtype) for s in initial)
        last, hidden = lax.scan(take_step, start, (jnp.arange(len(x)), gates), reverse=reverse)
        return hidden, *last

    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    runs = [run_direction(*entry) for entry in enumerate(directions[options["direction"]])]
    hidden, *last = (jnp.stack(parts, -3) for parts in zip(*runs, strict=True))
    if options["layout"]:
        return hidden.transpose(2, 0, 1, 3), *(part.swapaxes(0, 1) for part in last)
    return hidden, *last
