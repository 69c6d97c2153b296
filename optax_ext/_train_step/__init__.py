"""Jitted steps that donate the parameters and the optimizer state, and their memory footprint."""
