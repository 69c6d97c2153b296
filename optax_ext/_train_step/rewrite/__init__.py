"""Rewrites a training step so that each scanned layer is updated during the backward pass.

A stack is an array with one slice for each layer. The modules run in this order:

1. `graph` traces the step, with each leaf's update as one primitive (`opaque`), and
   `loop_interchange` moves a scan over layers outside a scan over micro-batches.
2. `streams` finds the gradients that can be consumed one layer at a time, using `slice_rules`.
3. `scheduler` orders the operations and the backward passes.
4. `executor` emits them, with the stacks updated in place in each scan's carry.
"""
