"""Step time and memory beside the peers. Run `python -m benchmarks.speed`."""
