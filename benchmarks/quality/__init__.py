"""Compares the validation loss of each format with Optax's in float32. See docs/quality.md."""
