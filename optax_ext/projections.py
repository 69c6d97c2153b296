"""The names of `optax.projections`. Those that sum over a tree do so in float32."""

import optax
from optax.projections import (
    projection_box,
    projection_hypercube,
    projection_linf_ball,
    projection_non_negative,
)

from optax_ext._wrappers.factories import adapt_function

projection_halfspace = adapt_function(optax.projections.projection_halfspace, keeps_dtypes=True)
projection_hyperplane = adapt_function(optax.projections.projection_hyperplane, keeps_dtypes=True)
projection_l1_ball = adapt_function(optax.projections.projection_l1_ball, keeps_dtypes=True)
projection_l1_sphere = adapt_function(optax.projections.projection_l1_sphere, keeps_dtypes=True)
projection_l2_ball = adapt_function(optax.projections.projection_l2_ball, keeps_dtypes=True)
projection_l2_sphere = adapt_function(optax.projections.projection_l2_sphere, keeps_dtypes=True)
projection_simplex = adapt_function(optax.projections.projection_simplex, keeps_dtypes=True)
projection_vector = adapt_function(optax.projections.projection_vector, keeps_dtypes=True)

__all__ = [
    "projection_box",
    "projection_halfspace",
    "projection_hypercube",
    "projection_hyperplane",
    "projection_l1_ball",
    "projection_l1_sphere",
    "projection_l2_ball",
    "projection_l2_sphere",
    "projection_linf_ball",
    "projection_non_negative",
    "projection_simplex",
    "projection_vector",
]
