"""Trains a small GPT to count in steps. The model with its loss is compiled, and so is AdamW."""

import torch
import torch.nn.functional as F
from torch import nn

WORDS, LENGTH, WIDTH, HEADS = 32, 24, 64, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.merge = nn.Linear(WIDTH, WIDTH)
        widen, narrow = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.LayerNorm(WIDTH), widen, nn.GELU(), narrow, nn.Dropout(0.1))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(y.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))

    def forward(self, tokens):
        places = torch.arange(LENGTH, device=tokens.device)
        logits = self.layers(self.words(tokens[:, :-1]) + self.places(places))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = GPT().to(device)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
loss_of = torch.compile(model, backend="fuseplan")
update = torch.compile(optimizer.step, backend="fuseplan")

for step in range(200):
    start, stride = torch.randint(WORDS, (32, 1)), torch.randint(1, 4, (32, 1))
    loss = loss_of(((start + stride * torch.arange(LENGTH + 1)) % WORDS).to(device))
    optimizer.zero_grad()
    loss.backward()
    update()
    if step % 50 == 49:
        print(f"step {step + 1}: loss {loss.item():.3f}")
