"""Runs PyTorch's optimizers on the problems of `helpers.sample_problem`."""

import torch

NAMES = {"bias": "bias", "kernel": "kernel"}


def run_torch_optimizer(name, kwargs, params, gradients, dtype=torch.float32):
    tensors = {key: torch.tensor(x, dtype=dtype, requires_grad=True) for key, x in params.items()}
    optimizer = getattr(torch.optim, name)(tensors.items(), **{"lr": 0.02} | kwargs)
    return optimizer, tensors, apply_gradients(optimizer, tensors, gradients)


def apply_gradients(optimizer, tensors, gradients):
    for step in gradients:
        for key, gradient in step.items():
            tensors[key].grad = (
                None if gradient is None else torch.tensor(gradient, dtype=tensors[key].dtype)
            )
        optimizer.step()
    return {key: x.detach().float().numpy().copy() for key, x in tensors.items()}
