"""Trains a small network to tell upright bars from flat ones."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).relu().amax((2, 3)))


def batch(count):
    pictures, is_upright = torch.randn(count, 1, 12, 12) * 0.3, torch.rand(count) < 0.5
    pictures[torch.arange(count), 0, torch.randint(1, 11, (count,))] += 1
    pictures[is_upright] = pictures[is_upright].mT
    return pictures.to(device), is_upright.long().to(device)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.compile(Net().to(device), backend="fuseplan")
optimizer = torch.optim.Adam(model.parameters(), 0.02)
for _ in range(60):
    pictures, labels = batch(64)
    optimizer.zero_grad()
    scores = model(pictures)
    F.cross_entropy(scores, labels).backward()
    optimizer.step()

accuracy = (scores.argmax(1) == labels).float().mean()
print(f"{accuracy:.0%} of the last batch were right")
