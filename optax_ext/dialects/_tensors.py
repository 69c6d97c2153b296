"""Converts another framework's tensors to NumPy arrays and scalars, without importing it."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

Tensor = npt.ArrayLike
"""A NumPy array, a PyTorch or Paddle tensor, or a Keras variable."""


def _convert_torch_tensor(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "local_shards"):
        raise ValueError(
            "a ShardedTensor holds only the shards of this process. Request full "
            "tensors, with options=StateDictOptions(full_state_dict=True)."
        )
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):  # A DTensor gathers its shards from all processes.
        tensor = tensor.full_tensor()
    if tensor.is_sparse:  # Sparse gradients make SGD's momentum sparse.
        tensor = tensor.to_dense()
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has no bfloat16.
        tensor = tensor.float()
    return tensor.cpu().numpy()


def to_numpy(tensor: Any) -> np.ndarray:
    """Returns a host copy of `tensor`, with bfloat16 and float16 upcast to float32."""
    if str(getattr(tensor, "dtype", "")).startswith("torch."):
        tensor = _convert_torch_tensor(tensor)
    elif hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu().numpy()
    array = np.asarray(tensor)
    if array.dtype == np.uint16:  # Paddle exports bfloat16 as uint16 bit patterns.
        array = array.view(jnp.bfloat16)
    is_low_precision = array.dtype in (jnp.bfloat16, jnp.float16)
    return array.astype(np.float32 if is_low_precision else array.dtype)


def unwrap_scalar(value: Any) -> Any:
    """Converts a framework's one-element tensor to a Python number. Other values are unchanged."""
    is_tensor = hasattr(value, "numpy") or hasattr(value, "detach")
    return to_numpy(value).item() if is_tensor and math.prod(value.shape) == 1 else value
