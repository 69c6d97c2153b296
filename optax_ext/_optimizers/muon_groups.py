"""Assigns each leaf to Muon or to AdamW, and runs the step of both groups."""

import dataclasses

import jax.numpy as jnp
import optax
from optax import OptState, Params, Updates

from optax_ext._engine import leaf_options, validation
from optax_ext._engine.leaf_options import Prefix
from optax_ext._engine.optimizer import Optimizer
from optax_ext._engine.transformation import (
    Transformation,
    UpdateOptions,
    make_update_tree,
    run_transformation,
)
from optax_ext._engine.validation import MismatchError
from optax_ext._optax_compat import is_prefix_function
from optax_ext._optimizers.muon_layers import find_hidden_matrices
from optax_ext._utils import dtypes, sharding, trees
from optax_ext._utils.matrix_axes import Axes, MatrixAxes, Shape
from optax_ext._utils.trees import Path, Tree


def _is_dimension_entry(node: object) -> bool:
    return node is None or isinstance(node, optax.contrib.MuonDimensionNumbers)


def _parse_dimension_numbers(
    name: str, path: Path, shape: Shape, layer_axes: Axes, numbers: Tree
) -> MatrixAxes:
    rank = len(shape)
    if _is_dimension_entry(numbers):
        sides = [(axes,) if isinstance(axes, int) else tuple(axes) for axes in numbers]
        if all(axes and all(-rank <= axis < rank for axis in axes) for axes in sides):
            rows, columns = (tuple(axis % rank for axis in axes) for axes in sides)
            if len({*rows, *columns, *layer_axes}) == len(rows + columns + layer_axes):
                return MatrixAxes(rows, columns)
    raise MismatchError(
        f"{name} has {numbers!r} for {trees.format_path(path)}, whose shape is {shape} and whose "
        f"layer axes are {layer_axes}. Give MuonDimensionNumbers with distinct axes of that leaf "
        "that are not layer axes, or None if it is not to be orthogonalized."
    )


def _resolve_layer_axes(layer_axes: Prefix, params: Params) -> dict[Path, Axes]:
    """The layer axes of each trainable leaf."""
    leaves = trees.flatten_by_path(params)
    resolved = leaf_options.resolve_layer_axes(layer_axes, params)
    return {p: x for p, x in resolved.items() if dtypes.is_trainable(jnp.result_type(leaves[p]))}


def _resolve_dimension_numbers(
    name: str, dimension_numbers: Prefix, params: Params, layer_axes: dict[Path, Axes]
) -> dict[Path, MatrixAxes]:
    """The axes that the argument called `name` gives to each leaf whose entry is not None."""
    expected, leaves = "MuonDimensionNumbers or None", trees.flatten_by_path(params)
    entries = leaf_options.resolve_prefix(
        name, dimension_numbers, params, expected, _is_dimension_entry
    )
    return {
        path: _parse_dimension_numbers(name, path, jnp.shape(leaves[path]), axes, entries[path])
        for path, axes in layer_axes.items()
        if entries[path] is not None
    }


def _find_matrices(
    params: Params, layer_axes: dict[Path, Axes], dimension_numbers: Prefix
) -> dict[Path, MatrixAxes]:
    """The leaves that `muon` orthogonalizes, each with the axes of its matrices."""
    if dimension_numbers is None:
        return find_hidden_matrices(params, layer_axes)
    name = "muon_weight_dimension_numbers"
    return _resolve_dimension_numbers(name, dimension_numbers, params, layer_axes)


def _bind_matrices(
    optimizer: Optimizer,
    params: Params,
    layer_axes: dict[Path, Axes],
    matrices: dict[Path, MatrixAxes],
) -> Optimizer:
    """`optimizer` with the axes of each leaf, and with its options resolved on the whole tree."""
    if not optimizer.config.rule.adaptive:  # type: ignore[attr-defined]
        # Nothing couples the matrices of one leaf, so each can be updated separately.
        leaves = trees.flatten_by_path(params)
        layer_axes = {p: x.get_batch_axes(jnp.ndim(leaves[p])) for p, x in matrices.items()}
    config = dataclasses.replace(
        optimizer.config,
        layer_axes=frozenset(layer_axes.items()),
        matrix_axes=frozenset(matrices.items()),
    )
    mask = optimizer.mask(params) if is_prefix_function(optimizer.mask) else optimizer.mask
    return dataclasses.replace(optimizer, config=config, mask=mask, layer_axes=None)


def muon_labels(
    params: Params, *, layer_axes: Prefix = None, muon_weight_dimension_numbers: Prefix = None
) -> Tree:
    """A tree like `params` that says where `muon` sends each leaf: `"muon"` or `"adam"`.

    Without dimension numbers, Muon takes dense, attention and convolution kernels, except those
    that are named like an embedding or an output head.

    Args:
        params: A tree of parameters.
        layer_axes: As in `muon`.
        muon_weight_dimension_numbers: As in `muon`.

    Returns:
        The tree of labels.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> params = {"embed": jnp.ones((9, 4)), "norm": jnp.ones((2, 4)), "w": jnp.ones((2, 4, 4))}
        >>> ox.muon_labels(params, layer_axes={"embed": None, "norm": 0, "w": 0})
        {'embed': 'adam', 'norm': 'adam', 'w': 'muon'}
    """
    params = trees.filter_arrays(params)
    matrices = _find_matrices(
        params, _resolve_layer_axes(layer_axes, params), muon_weight_dimension_numbers
    )
    labels = {
        path: "muon" if path in matrices else "adam" for path in trees.flatten_by_path(params)
    }
    return trees.replace_leaves(params, labels)


def _mask_leaves(tree: Tree, paths: set[Path]) -> Tree:
    return trees.replace_leaves(tree, dict.fromkeys(paths, optax.MaskedNode()))


@dataclasses.dataclass(eq=False, repr=False)
class MuonGroups(Transformation):
    """Two optimizers with the state of an `optax.partition`.

    Unlike that, it assigns the leaves by the parameters, so a gradient may be None, and it lets
    both optimizers write the weights themselves.
    """

    muon: Optimizer
    adam: Optimizer
    dimension_numbers: Prefix

    def _make_groups(self, params: Params) -> dict[str, tuple[Optimizer, set[Path]]]:
        """Each optimizer, with the paths of the leaves that are masked from it."""
        layer_axes = _resolve_layer_axes(self.muon.layer_axes, params)
        matrices = _find_matrices(params, layer_axes, self.dimension_numbers)
        muon = _bind_matrices(self.muon, params, layer_axes, matrices)
        adam_paths = trees.flatten_by_path(params).keys() - matrices.keys()
        return {"muon": (muon, adam_paths), "adam": (self.adam, set(matrices))}

    def init(self, params: Params) -> OptState:
        validation.validate_params(params)
        states = {
            label: optax.MaskedState(optimizer.init(_mask_leaves(params, masked)))
            for label, (optimizer, masked) in self._make_groups(params).items()
        }
        # A group may have no leaves, and so not know the devices.
        return sharding.colocate_scalars(optax.PartitionState(states), trees.to_arrays(params))

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        validation.validate_state_class("muon", state, optax.PartitionState)
        if params is None:
            raise ValueError(
                "muon needs the parameters, because it decays them. "
                "Call update(gradients, state, params)."
            )
        params, states = trees.filter_arrays(params), {}
        outputs: trees.Leaves = {}
        for label, (optimizer, masked) in self._make_groups(params).items():
            group_gradients, group_params = (
                _mask_leaves(gradients, masked),
                _mask_leaves(params, masked),
            )
            group_state = state.inner_states[label].inner_state
            output, group_state = run_transformation(
                optimizer, group_gradients, group_state, group_params, options
            )
            outputs |= trees.flatten_by_path(output)
            states[label] = optax.MaskedState(group_state)
        output_tree = trees.replace_leaves(
            params, dict.fromkeys(trees.flatten_by_path(params)) | outputs
        )
        output = (
            output_tree
            if options.returns_params
            else make_update_tree(outputs, gradients, output_tree)
        )
        return output, optax.PartitionState(states)


@dataclasses.dataclass(eq=False, repr=False)
class ScaleByMuon(Transformation):
    """Muon's rule for every leaf, with the state of `optimizer`."""

    optimizer: Optimizer
    dimension_numbers: Prefix

    def _bind_optimizer(self, tree: Tree) -> Optimizer:
        name, leaves = "weight_dimension_numbers", trees.flatten_by_path(tree)
        layer_axes = _resolve_layer_axes(self.optimizer.layer_axes, tree)
        matrices = _resolve_dimension_numbers(name, self.dimension_numbers, tree, layer_axes)
        for path in [path for path in layer_axes if path not in matrices]:
            shape = jnp.shape(leaves[path])
            axes = tuple(axis for axis in range(len(shape)) if axis not in layer_axes[path])
            if len(axes) != 2:
                raise MismatchError(
                    f"scale_by_muon needs matrices, but {trees.format_path(path)} has shape "
                    f"{shape}. Name its axes in {name} or layer_axes, or use muon, which gives "
                    "vectors to AdamW."
                )
            matrices[path] = MatrixAxes(axes[:1], axes[1:])
        return _bind_matrices(self.optimizer, tree, layer_axes, matrices)

    def init(self, params: Params) -> OptState:
        return self._bind_optimizer(params).init(params)

    def run_update(
        self, gradients: Updates, state: OptState, params: Params | None, options: UpdateOptions
    ) -> tuple[Updates, OptState]:
        tree = trees.filter_arrays(gradients if params is None else params)
        return self._bind_optimizer(tree).run_update(gradients, state, params, options)
