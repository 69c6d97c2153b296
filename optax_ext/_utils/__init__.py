"""Pytree, dtype and arithmetic utilities that are independent of optimizers."""
