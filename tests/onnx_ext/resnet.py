"""ResNet-18 (He et al., 2015) in plain PyTorch, and its export to ONNX."""

import warnings

import torch
from torch import nn


def make_conv_norm(inputs, outputs, size, stride):
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    norm = nn.BatchNorm2d(outputs)
    # Fresh batch normalization is the identity, which would hide a mix-up of its four tensors.
    for tensor in (norm.weight, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    for tensor in (norm.bias, norm.running_mean):
        nn.init.normal_(tensor, std=0.1)
    return nn.Sequential(conv, norm)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first = make_conv_norm(inputs, outputs, 3, stride)
        self.second = make_conv_norm(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else make_conv_norm(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def make_resnet18(width=64):
    """Seeded random weights, in inference mode; `width` 64 is the published network."""
    torch.manual_seed(0)
    channels = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    return nn.Sequential(
        make_conv_norm(3, width, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, padding=1),
        *map(Residual, channels, channels[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(channels[-1], 1000),
    ).eval()


def export_module(module, example, path, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.tensor(example),), path, verbose=False, **options)
    return path
