"""Small token models, each with a batch, on which FLOPs are counted."""

import torch
from torch import nn
from torch.nn import functional

WORDS, WIDTH, ROWS, LENGTH = 200, 64, 3, 24


def ids():
    return torch.randint(WORDS, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(experts)) if experts else None

    def forward(self, x):
        heads = (each.unflatten(-1, (4, -1)).transpose(1, 2) for each in self.c_attn(x).chunk(3, -1))
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.c_proj(attended.transpose(1, 2).flatten(2))
        if self.experts:
            parts = x.chunk(len(self.experts), 1)
            x = torch.cat([expert(part) for expert, part in zip(self.experts, parts, strict=True)], 1)
        return x + self.down(self.up(x).relu())


class Gpt(nn.Module):
    """Returns its loss. The head is a layer that shares the embedding's weight, or else a bare product."""

    def __init__(self, has_head=True, experts=0):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block(experts) for _ in range(3)))
        self.head = nn.Linear(WIDTH, WORDS, bias=False) if has_head else None
        if has_head:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.blocks(self.embedding(tokens) + self.positions)
        logits = self.head(x) if self.head else x @ self.embedding.weight.T
        return functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


# Of `Gpt()`, by the formula in docs/gpus.md.
GPT_FLOPS = 6 * (3 * 12 * WIDTH**2 + WORDS * WIDTH) + 12 * 3 * WIDTH * LENGTH
