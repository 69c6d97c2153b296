"""The counts of XLA's compiler for an NVIDIA H100. Run `make gpu-report`."""
