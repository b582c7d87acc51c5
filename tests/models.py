"""Small networks, written out so that the tests need no model library."""

import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, channels, filters, stride):
        super().__init__()
        self.path = nn.Sequential(
            *normed(channels, filters, 3, stride),
            nn.ReLU(inplace=True),
            *normed(filters, filters, 3),
        )
        self.shortcut = nn.Sequential(*normed(channels, filters, 1, stride) if stride > 1 else ())

    def forward(self, x):
        y = self.path(x)
        y += self.shortcut(x)
        return y.relu_()


def normed(channels, filters, taps, stride=1):
    return nn.Conv2d(channels, filters, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(
        filters
    )


def resnet():
    return nn.Sequential(
        *normed(3, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        Block(16, 16, 1),
        Block(16, 32, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 10),
    )


class Encoder(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed, self.qkv = nn.Embedding(50, width), nn.Linear(width, 3 * width)
        self.first, self.second = nn.LayerNorm(width), nn.RMSNorm(width)
        self.feed = nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width))

    def forward(self, tokens):
        x = self.embed(tokens)
        heads = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        x = self.first(x + F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return self.second(x + self.feed(x))
