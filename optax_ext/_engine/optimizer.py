"""`make_optimizer`, which turns an update rule into an Optax transformation."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike
from optax import OptState, Params, Updates

from optax_ext import _optax_compat
from optax_ext._engine import arguments, initial_state, leaf_options, validation
from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.state import StateLayout, get_state_class
from optax_ext._engine.transformation import Transformation, UpdateOptions
from optax_ext._engine.tree_update import OptimizerConfig, update_tree
from optax_ext._storage.moment_formats import MomentsName, make_moment_format
from optax_ext._storage.weight_formats import UNROUNDED, WeightsName
from optax_ext._utils import trees
from optax_ext.rules import TrustRatio, UpdateRule, WeightDecay


@dataclasses.dataclass(eq=False, repr=False)
class Optimizer(Transformation):
    name: str
    config: OptimizerConfig
    state_class: type
    mask: Prefix
    layer_axes: Prefix

    def init(self, params: Params) -> OptState:
        if not self.config.rule.state_specs:  # As in Optax, an unfiltered model is then accepted.
            params = trees.filter_arrays(params)
        validation.validate_params(params)
        _optax_compat.validate_init(self.name, params)
        state = self._make_state(trees.to_arrays(params))
        return initial_state.match_mapped_state(state, params)

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        params = trees.filter_arrays(params)
        tree = gradients if params is None else params
        validation.validate_state_class(
            self.name, state, self.state_class, lambda: self._make_state(tree)
        )
        if params is None:
            reason = "it decays them" if self.config.weight_decays else None
            reason = "its trust ratio uses their norms" if self.config.trust_ratio else reason
            weight_format = self.config.weight_format
            validation.validate_params_are_optional(self.name, state, weight_format, reason)
        _optax_compat.validate_update(self.name, params, gradients)

        config = self._resolve_config(tree, state.count)
        if self.mask is not None:
            paths = leaf_options.find_undecayed_paths(self.mask, tree)
            config = dataclasses.replace(config, undecayed_paths=paths)
        config = dataclasses.replace(
            config, enabled=options.enabled, returns_params=options.returns_params
        )
        config_arrays = trees.split_static_leaves(config)
        output, fields = update_tree(config_arrays, gradients, state._asdict(), params)
        return output, self.state_class(**fields)

    def _resolve_config(self, params: Params, count: Array) -> OptimizerConfig:
        """The config with its schedules evaluated at `count`, and with the axes of each leaf."""
        config = jax.tree.map(
            lambda x: jnp.asarray(x(count), float) if callable(x) else x, self.config
        )
        config = dataclasses.replace(config, learning_rate=jnp.asarray(config.learning_rate, float))
        if self.layer_axes is None:
            return config
        layer_axes = leaf_options.resolve_layer_axes(self.layer_axes, params)
        return dataclasses.replace(config, layer_axes=frozenset(layer_axes.items()))

    def _make_state(self, params: Params) -> OptState:
        config = self._resolve_config(params, jnp.zeros((), jnp.int32))
        return initial_state.make_state(self.state_class, config, params)


def make_optimizer(
    rule: UpdateRule,
    learning_rate: optax.ScalarOrSchedule | None,
    *,
    weight_decay: optax.ScalarOrSchedule | WeightDecay | Sequence[WeightDecay] | None = None,
    mask: Prefix = None,
    layer_axes: Prefix = None,
    moments: MomentsName = "32bit",
    weights: WeightsName = "master",
    mu_dtype: DTypeLike | None = None,
    trust_ratio: TrustRatio | None = None,
    maximize: bool = False,
    first_count: int | Array = 1,
    skip_nonfinite: bool = False,
    round_updates: bool = True,
    name: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Makes an optimizer from the mathematics in an `UpdateRule`.

        state = rule.update_state(state, g, p, count)
        p = p - lr * (rule.compute_direction(state, g, p, count) + weight_decay * p)

    The result supports every format, sharding, checkpoints, `get_moments` and `set_moments`, and
    works in `chain`, `MultiSteps` and `make_train_step`, exactly as the built-in optimizers do.

    Args:
        rule: An instance of a subclass of `UpdateRule`.
        learning_rate: A number, an array that broadcasts against each leaf, or a schedule of the
            number of updates so far. With None, the update is the direction itself.
        weight_decay: A number or a schedule for decoupled decay, or `WeightDecay`s for other kinds.
        mask: Which leaves decay: a tree of booleans that is a prefix of the parameters, or a
            function from the parameters to such a tree. By default all do.
        layer_axes: For leaves that stack layers, as under `scan`: the axis or the tuple of axes
            that index the layers, and None for other leaves. It is a prefix, like `mask`.
        moments: The bits for each element of a state array: `"32bit"`, `"16bit"` or `"8bit"`.
        weights: How a step is applied to a bfloat16 or float16 leaf: through a float32 `"master"`
            copy, by `"stochastic"` rounding, or with a one-byte `"residual"`.
        mu_dtype: With `"32bit"`, another dtype for the signed arrays, rounded to nearest.
        trust_ratio: Scales each layer's step in proportion to its norm, as LAMB does.
        maximize: Whether to negate the gradient first.
        first_count: The `count` of the first step.
        skip_nonfinite: Whether an element whose gradient or new weight is not finite stays
            unchanged. By default it becomes NaN.
        round_updates: With False, `weights` is unused and the update is not rounded onto the
            weight, so that later members of a `chain` can transform it.
        name: What error messages call the optimizer. By default, the class name of `rule`.

    Returns:
        An Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> class SignDescent(ox.UpdateRule):
        ...     def compute_direction(self, state, grad, param, count):
        ...         return jnp.sign(grad)
        >>> tx, p = ox.make_optimizer(SignDescent(), 0.25), jnp.ones(())
        >>> float(ox.make_step(tx)(p, tx.init(p), 3.0)[0])
        0.75
    """
    arguments.validate_rule(rule)
    name = name or type(rule).__name__
    arguments.parse_choice("moments", moments, ("32bit", "16bit", "8bit"))
    rule = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, rule)
    rule = rule.adapt_to_format(moments)
    moment_format = make_moment_format(
        rule, moments, arguments.parse_dtype("mu_dtype", mu_dtype, moments)
    )
    arguments.validate_format_limits(name, rule, moment_format)
    weight_format = arguments.parse_weight_format(weights) if round_updates else UNROUNDED
    config = OptimizerConfig(
        rule,
        arguments.parse_learning_rate(learning_rate),
        moment_format,
        weight_format,
        arguments.parse_weight_decays(weight_decay),
        trust_ratio,
        maximize,
        first_count,
        skip_nonfinite,
    )
    layout = StateLayout(rule.name, make_moment_format(rule, moments), weight_format)
    return Optimizer(
        name,
        config,
        get_state_class(layout),
        arguments.require_static("mask", mask),
        arguments.require_static("layer_axes", layer_axes),
    ).to_optax()
