"""Models that every recipe applies to."""

import torch
from torch import nn

import benchmark_lib as bl


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3)
        self.words = nn.Embedding(9, 16)
        self.head = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 3))

    def forward(self, image, unused=None, ids=None, **ignored):
        image = self.conv(image).flatten(1)
        words = self.words(ids)[:, None]
        words = nn.functional.scaled_dot_product_attention(words, words, words)
        return {"logits": self.head(image + words.mean((1, 2))), "image": image}


def net_sample(batch, length):
    ids = torch.randint(9, (batch, length))
    return bl.Inputs(torch.rand(batch, 2, 4, 4), types=0 * ids, ids=ids)


def fragile(width, features=16):
    """Its first layer sees one huge feature, which it ignores."""
    torch.manual_seed(0)
    layers = [nn.Linear(features, width), *(nn.Linear(width, width) for _ in range(3)), nn.Linear(width, 4)]
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.Identity())))
    x = torch.randn(400, features)
    x[:, 0] = 1e4
    model[0].weight.data[:, 0] = 0
    return model.requires_grad_(False), x
