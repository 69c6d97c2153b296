"""Turns an update rule and two storage formats into an optimizer."""
