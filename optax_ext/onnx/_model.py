"""An ONNX model as a pure function of its weights."""

import os
import warnings
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optax_ext.onnx._loading import rewriting, stored, summary, weights
from optax_ext.onnx._loading.binding import bind_model
from optax_ext.onnx._loading.files import (
    Source,
    copy_model,
    describe_source,
    read_model,
    write_model,
)
from optax_ext.onnx._loading.nodes import MALFORMED_MODEL_ERRORS
from optax_ext.onnx._loading.supported import check_operators
from optax_ext.onnx._loading.uses import find_uses
from optax_ext.onnx._runtime import arguments
from optax_ext.onnx._runtime.batch import evaluate_batch
from optax_ext.onnx._runtime.graph import evaluate_graph
from optax_ext.onnx._runtime.integers import convert_to_jax


class Model:
    """An ONNX model that JAX can run and train. `load` returns one.

    Printing it shows its inputs, the tensors that train, and why each of the others is fixed.

    Attributes:
        params: The trainable tensors by name, with the values in the file. A step from
            `make_step` donates its arguments, so continue with the arrays that it returns.
        input_names: The inputs that `apply` takes, in order. Initializers are not among them.
        output_names: The outputs that `apply` returns, in order.
    """

    def __init__(self, source: Source, *, trainable: weights.Trainable | None = None) -> None:
        proto = read_model(source)
        try:
            tensors = stored.read_tensors(stored.iterate_stored_tensors(proto.graph))
            skeleton = rewriting.make_skeleton(proto, tensors)
            check_operators(skeleton)
            graph = bind_model(skeleton, tensors)
            self._inputs = list(skeleton.graph.input)
            float_inputs = [
                x.name for x in self._inputs if arguments.get_declared_dtype(x).kind not in "biu"
            ]
            uses = find_uses(graph, float_inputs)
            fixed = weights.find_frozen_tensors(proto, tensors, uses)
        except MALFORMED_MODEL_ERRORS as error:
            raise ValueError(f"{describe_source(source)} cannot be loaded. {error}") from error
        self.input_names, self.output_names = graph.inputs, graph.outputs
        self._weight_bytes = sum(tensor.nbytes for tensor in tensors.values())

        self._fixed = weights.apply_trainable_option(tensors, fixed, trainable)
        trained = weights.select_trainable(tensors, self._fixed)
        self._ties = weights.find_tied_weights(trained, uses, trainable)
        self._dtypes = {name: value.dtype for name, value in trained.items()}
        for name, dtype in self._dtypes.items():
            arguments.check_float64_enabled(name, dtype)
        self.params: dict[str, Array] = {
            name: jax.device_put(value) for name, value in trained.items() if name not in self._ties
        }
        self._shapes = {name: value.shape for name, value in self.params.items()}
        constants = {name: value for name, value in graph.constants.items() if name not in trained}
        self._graph = graph._replace(constants=constants)

        for name, storage in stored.iterate_stored_tensors(proto.graph):
            if name in trained:
                stored.clear_values(storage)
        self._proto_without_weights = copy_model(proto)  # Only a copy frees the cleared fields.

    def __repr__(self) -> str:
        return summary.format_summary(
            self._graph, self._inputs, self._shapes, self._ties, self._fixed
        )

    def apply(self, params: Mapping[str, ArrayLike], *inputs: ArrayLike) -> tuple[Array, ...]:
        """Runs the model. Pure, so it works under `jax.jit`, `jax.grad` and `jax.vmap`.

        Args:
            params: Weights with the keys and shapes of `self.params`, in any float dtype.
            *inputs: One array for each of `input_names`, with any batch size.

        Returns:
            A tuple with one array for each of `output_names`.

        Raises:
            ValueError: The file has a fixed batch size, and its graph is not valid at the
                given one.

        Examples:
            >>> import numpy as np, onnx
            >>> from optax_ext.onnx import load
            >>> proto = onnx.parser.parse_model('''
            ...     <ir_version: 8, opset_import: ["": 18]>
            ...     linear (float[n, 2] x) => (float[n, 1] y) <float[2, 1] w = {1, 2}>
            ...     { y = MatMul(x, w) }''')
            >>> model = load(proto)
            >>> model.apply(model.params, np.float32([[3, 4]]))[0].tolist()
            [[11.0]]
        """
        arguments.check_params(params, self._shapes)
        if len(inputs) != len(self.input_names):
            raise TypeError(f"The model takes the inputs {self.input_names}; got {len(inputs)}.")
        arrays = {
            declared.name: arguments.convert_input(declared, value)
            for declared, value in zip(self._inputs, inputs, strict=True)
        }
        values_by_name = {name: jnp.asarray(value) for name, value in params.items()} | arrays
        values_by_name |= {copy: values_by_name[source].T for copy, source in self._ties.items()}
        batched_names, exported_batch_size = arguments.find_resized_inputs(self._inputs, arrays)
        # ONNX broadcasts as NumPy does, regardless of the caller's promotion settings.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            outputs = (
                evaluate_batch(self._graph, values_by_name, batched_names, exported_batch_size)
                if batched_names
                else evaluate_graph(self._graph, values_by_name)
            )
            return tuple(map(convert_to_jax, outputs))

    def save(self, params: Mapping[str, ArrayLike], path: str | os.PathLike[str]) -> None:
        """Writes the model with `params` as its weights, in the dtypes it was loaded with.

        The write is atomic. An existing file, such as the source, is replaced and keeps its
        permissions. Weights near or over 2 GiB are written to an external data file.

        Args:
            params: Finite weights with the keys and shapes of `self.params`.
            path: The file to write, in an existing directory.

        Examples:
            >>> import tempfile
            >>> import numpy as np, onnx
            >>> from optax_ext.onnx import load
            >>> proto = onnx.parser.parse_model('''
            ...     <ir_version: 8, opset_import: ["": 18]>
            ...     linear (float[n, 2] x) => (float[n, 1] y) <float[2, 1] w = {1, 2}>
            ...     { y = MatMul(x, w) }''')
            >>> model = load(proto)
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     model.save({'w': 2 * model.params['w']}, f'{directory}/model.onnx')
            ...     load(f'{directory}/model.onnx').params['w'].tolist()
            [[2.0], [4.0]]
        """
        arguments.check_params(params, self._shapes)
        proto = copy_model(self._proto_without_weights)
        for name, storage in stored.iterate_stored_tensors(proto.graph):
            if name in self._dtypes:
                key, dtype = self._ties.get(name, name), self._dtypes[name]
                with np.errstate(over="ignore"):
                    values = np.asarray(params[key]).astype(dtype)
                if not np.isfinite(values).all():
                    raise ValueError(
                        f"params[{key!r}] is not finite in {dtype}, so nothing was saved. "
                        "Training may have diverged; save earlier weights."
                    )
                stored.write_values(storage, values.T if name in self._ties else values)
        write_model(proto, path, self._weight_bytes)


def load(path_or_proto: Source, *, trainable: weights.Trainable | None = None) -> Model:
    """Reads an ONNX model for training in JAX, and warns if it finds nothing to train.

    Args:
        path_or_proto: The path of a binary ONNX file, with any external data beside it, or an
            `onnx.ModelProto`, which is left unchanged.
        trainable: By default, the tensors inferred to be weights train. With a list of names,
            only those do. A dict from names to True or False changes only the named ones. A name
            with `*` selects the default weights that it matches, as in `"encoder.*"`.

    Returns:
        A `Model` with `params`, `apply(params, *inputs)` and `save(params, path)`.

    Raises:
        ValueError: The file is corrupt or exceeds a size limit, its external data is missing, or it
            has an opset, operator, attribute or dtype that is not supported. The message names
            the file and the node.

    Examples:
        >>> import numpy as np, onnx
        >>> from optax_ext.onnx import load
        >>> proto = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 18]>
        ...     linear (float[n, 2] x) => (float[n, 1] y) <float[2, 1] w = {1, 2}>
        ...     { y = MatMul(x, w) }''')
        >>> model = load(proto)
        >>> model.params['w'].shape
        (2, 1)
    """
    model = Model(path_or_proto, trainable=trainable)
    if not model.params and trainable is None:
        warnings.warn(summary.NO_PARAMETERS_WARNING, stacklevel=2)
    return model
