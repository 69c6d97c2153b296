"""Small networks of the usual families in plain PyTorch, written as their libraries write them."""

import math

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, HEADS, LENGTH = 20, 16, 4, 12


def split_heads(x):
    return x.view(x.shape[0], x.shape[1], -1, WIDTH // HEADS).transpose(1, 2)


def join_heads(x):
    return x.transpose(1, 2).reshape(x.shape[0], x.shape[2], WIDTH)


def make_feed_forward(activation):
    return nn.Sequential(nn.Linear(WIDTH, 24), activation, nn.Linear(24, WIDTH))


class Bert(nn.Module):
    """Token 0 is padding, which the attention masks."""

    def __init__(self):
        super().__init__()
        self.token_embedding, self.position_embedding = (
            nn.Embedding(VOCABULARY, WIDTH),
            nn.Embedding(LENGTH, WIDTH),
        )
        self.register_buffer("positions", torch.arange(LENGTH)[None])
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.mlp, self.pooler = make_feed_forward(nn.GELU()), nn.Linear(WIDTH, 3)

    def forward(self, tokens):
        x = self.token_embedding(tokens) + self.position_embedding(
            self.positions[:, : tokens.shape[1]]
        )
        heads = (split_heads(layer(x)) for layer in (self.query, self.key, self.value))
        mask = (tokens != 0)[:, None, None].expand(-1, 1, tokens.shape[1], -1)
        x = self.first(x + join_heads(F.scaled_dot_product_attention(*heads, mask)))
        return self.pooler(self.second(x + self.mlp(x))[:, 0]).tanh()


class Gpt(nn.Module):
    """With a causal mask of -inf, a table of sines, and a head that is tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.token_embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        angles = torch.arange(LENGTH)[:, None] / 100 ** torch.linspace(0, 1, WIDTH // 2)
        self.register_buffer(
            "position_embedding", torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        )
        self.register_buffer("mask", torch.full((LENGTH, LENGTH), -math.inf).triu(1))
        self.attention, self.mlp = nn.Linear(WIDTH, 3 * WIDTH), make_feed_forward(nn.GELU("tanh"))
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, tokens):
        length = tokens.shape[1]
        x = self.token_embedding(tokens) + self.position_embedding[:length]
        q, k, v = map(split_heads, self.attention(self.norm(x)).split(WIDTH, -1))
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1]) + self.mask[:length, :length]
        x = x + self.gain * join_heads(scores.softmax(-1) @ v)
        return F.linear(x + self.mlp(x), self.token_embedding.weight)


class Llama(nn.Module):
    """With RMS normalization, rotary positions, grouped queries and a gated feed-forward layer."""

    def __init__(self):
        super().__init__()
        self.token_embedding, self.scale = (
            nn.Embedding(VOCABULARY, WIDTH),
            nn.Parameter(torch.ones(WIDTH)),
        )
        self.register_buffer("frequencies", torch.tensor([1.0, 0.1]))
        self.query, self.key, self.value, self.up, self.down = (
            nn.Linear(WIDTH, size, bias=False) for size in (WIDTH, 8, 8, 2 * WIDTH, VOCABULARY)
        )

    def forward(self, tokens):
        x = self.token_embedding(tokens)
        x = self.scale * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        angles = self.frequencies[:, None] @ torch.arange(tokens.shape[1])[None].float()
        angles = torch.cat([angles.T, angles.T], -1)

        def apply_rotary(y):
            return y * angles.cos() + torch.cat([-y[..., 2:], y[..., :2]], -1) * angles.sin()

        def repeat_heads(y):
            return y[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)

        q, k, v = (split_heads(layer(x)) for layer in (self.query, self.key, self.value))
        mixed = F.scaled_dot_product_attention(
            apply_rotary(q), repeat_heads(apply_rotary(k)), repeat_heads(v), is_causal=True
        )
        gate, up = self.up(x + join_heads(mixed)).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Vit(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 4, stride=4)
        self.token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.position_embedding = nn.Parameter(torch.zeros(1, 5, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, HEADS, 24, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.position_embedding
        return self.head(self.block(x)[:, 0])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.PReLU(4)
        )
        self.middle = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(4, 6, 3, padding=1), nn.InstanceNorm2d(6, affine=True)
        )
        self.up, self.head = nn.ConvTranspose2d(6, 4, 3, 2, 1, 1), nn.Conv2d(20, 2, 1)

    def forward(self, images):
        skip = self.down(images)
        low = self.middle(skip)
        resized = [F.interpolate(low, scale_factor=2, mode=m) for m in ("nearest", "bilinear")]
        return self.head(torch.cat([skip, self.up(low), *resized], 1))


class MobileNet(nn.Module):
    """Standardizes its input, then runs an inverted residual with squeeze and excitation."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Hardswish())
        self.depthwise = nn.Sequential(
            nn.Conv2d(8, 8, 3, 1, 1, groups=8, bias=False), nn.ReLU6(), nn.BatchNorm2d(8)
        )
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))

    def forward(self, images):
        x = self.stem((images - self.mean) / self.deviation)
        y = self.depthwise(x)
        return self.head(x + y * self.excite(y))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.token_embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(5, 3)
        self.lstm = nn.LSTM(WIDTH, 4, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 5, batch_first=True)

    def forward(self, tokens):
        return self.head(self.gru(self.lstm(self.token_embedding(tokens))[0])[0][:, -1])


def assign_distinct_weights(network):
    """Gives every weight another value, by which it can be found again after an export."""
    torch.manual_seed(0)
    count = sum(weights.numel() for weights in network.parameters())
    values = torch.linspace(-0.5, 0.51, count)[torch.randperm(count)]
    nn.utils.vector_to_parameters(values, network.parameters())
    for weights in network.parameters():
        weights.data = weights.data.clone()
    return network.eval()
