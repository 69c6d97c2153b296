"""Runs a checked graph on JAX arrays."""
