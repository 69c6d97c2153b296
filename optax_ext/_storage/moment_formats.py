"""Moment formats: the codec of each state array of a rule."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import numpy as np
from jax import Array

from optax_ext._storage.codec import Codec
from optax_ext._storage.float_codecs import Float16BitCodec, FloatCodec, Root8BitCodec
from optax_ext._storage.noise import Noise
from optax_ext._storage.pair_codec import PAIR_CODECS, PairCodec
from optax_ext._storage.scaled_codec import Scaled8BitCodec
from optax_ext._utils import dtypes
from optax_ext._utils.trees import Arrays
from optax_ext.rules import StateSpec, UpdateRule

MomentsName = Literal["32bit", "16bit", "8bit"]
"""The values of `moments`: the number of bits for each element of a moment."""


@dataclasses.dataclass(unsafe_hash=True)
class MomentFormat:
    """How the state arrays of a rule are stored.

    Attributes:
        name: The value of the `moments` argument.
        codecs: One for each field that is a tree like the parameters.
        shaped_arrays: The names of the arrays with a shape of their own, which are not encoded.
        fields: The fields of `codecs`.
        array_names: The names of the arrays that they store.
        scale_fields: The fields of their scales.
        side_fields: All fields that are not trees like the parameters: see `_engine/side_fields`.
        is_packed: Whether any codec rounds stochastically.
        pair_codec: The codec that stores `mu` and `nu` together, if there is one.
    """

    name: str
    codecs: tuple[Codec, ...]
    shaped_arrays: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.fields = [codec.field for codec in self.codecs]
        self.array_names = [name for codec in self.codecs for name in codec.names]
        self.scale_fields = [field for codec in self.codecs for field in codec.scale_fields]
        self.side_fields = [*self.scale_fields, *self.shaped_arrays]
        self.is_packed = any(codec.is_stochastic for codec in self.codecs)
        self.pair_codec = next((x for x in self.codecs if isinstance(x, PairCodec)), None)

    def get_dtypes(self, param_dtype: np.dtype) -> dict[str, np.dtype]:
        """The dtype of each of `fields` for a parameter of `param_dtype`."""
        if not dtypes.is_trainable(param_dtype):
            return dict.fromkeys(self.fields, dtypes.PLACEHOLDER)
        return {codec.field: codec.get_dtype(param_dtype) for codec in self.codecs}

    def holds_moments(self, stored: Arrays) -> bool:
        """Whether a parameter's arrays have dtypes that this format writes, not placeholders."""
        return all(
            dtypes.is_trainable(stored[field].dtype)
            if dtypes.is_trainable(dtype)
            else stored[field].dtype == dtype
            for field, dtype in self.get_dtypes(np.dtype(np.float32)).items()
        )

    def decode_state(
        self, stored: Arrays, ratio_unit: Array | None, param_dtype: np.dtype | None = None
    ) -> Arrays:
        """The rule's arrays for one parameter, from its fields in `stored`."""
        state = {name: stored[name] for name in self.shaped_arrays if name in stored}
        for codec in self.codecs:
            state |= codec.decode_arrays(stored, ratio_unit)
        if param_dtype is not None and param_dtype.name in ("float64", "complex128"):
            return {
                name: x.astype(np.promote_types(x.dtype, np.float64)) for name, x in state.items()
            }
        return state

    def encode_state(
        self, state: Arrays, stored: Arrays, ratio_unit: Array | None, noise: Noise | None
    ) -> Arrays:
        """New values for the fields in `stored`. `noise` is needed if the format is packed."""
        encoded = {name: state[name] for name in self.shaped_arrays if name in stored}
        for index, codec in enumerate(self.codecs):
            if codec.field in stored:
                substream = noise.select_substream(index) if noise and index else noise
                encoded |= codec.encode_arrays(state, stored, ratio_unit, substream)  # type: ignore[arg-type]
        return encoded


def _select_codec(name: str, spec: StateSpec, bits: int, signed_dtype: np.dtype | None) -> Codec:
    bits, signed = max(bits, spec.min_bits), spec.kind != "nonnegative"
    if bits == 32 or spec.kind == "float32":
        dtype = signed_dtype if spec.kind == "signed" else None
        limit = float(np.finfo(np.float16).max) if dtype == np.float16 else np.inf
        return FloatCodec(name, (name,), signed, dtype, gradient_limit=limit, is_stochastic=False)
    if bits == 16:
        return Float16BitCodec(f"{name}_16bit", (name,), signed)
    if not signed:
        return Root8BitCodec(f"{name}_8bit", (name,))
    scales = ("row", "column") if spec.column_scales else ("row",)
    scale_fields = tuple(f"{name}_{scale}_scale" for scale in scales)
    return Scaled8BitCodec(f"{name}_8bit", (name,), scale_fields=scale_fields)


def make_moment_format(
    rule: UpdateRule, name: str, signed_dtype: np.dtype | None = None
) -> MomentFormat:
    """The format called `name` for `rule`. `signed_dtype` overrides float32 in `"32bit"`."""
    specs: Mapping[str, StateSpec] = rule.state_specs
    bits, codecs = int(name.removesuffix("bit")), list[Codec]()
    if bits < 32 and (pair := rule.moment_pair):
        codecs.append(PAIR_CODECS[f"{'adamax' if pair.infinity_norm else 'adam'}_{name}"])
        specs = {key: spec for key, spec in specs.items() if key not in codecs[0].names}
    codecs += [
        _select_codec(key, x, bits, signed_dtype) for key, x in specs.items() if x.shape is None
    ]
    shaped_arrays = tuple(key for key, spec in specs.items() if spec.shape is not None)
    return MomentFormat(name, tuple(codecs), shaped_arrays)
