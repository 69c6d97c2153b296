"""How moments and weights are stored and rounded. Checkpoints hold these bit layouts."""
