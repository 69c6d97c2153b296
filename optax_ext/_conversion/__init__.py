"""Reading weights and moments out of a state, and writing them into another."""
