"""A small character-level GPT, and text to train it on."""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

CONTEXT = 64
WIDTH = 96
HEADS = 4
LAYERS = 2
VOCABULARY = 128

# Python's language reference, which comes with every Python.
TEXT = "\n".join(topics[name] for name in sorted(topics)).encode("ascii", "ignore")
_TOKENS = torch.frombuffer(bytearray(TEXT), dtype=torch.uint8).long()


def batch(step: int, size: int) -> torch.Tensor:
    """A step's windows of the text, whatever the number of ranks that share them."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(_TOKENS) - CONTEXT, (size, 1), generator=generator)
    return _TOKENS[starts + torch.arange(CONTEXT + 1)]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class GPT(nn.Module):
    """Its head is tied to its embedding, and its position table is frozen."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.05)
        angles = torch.arange(CONTEXT)[:, None] / 100 ** torch.linspace(0, 1, WIDTH // 2)
        self.positions = nn.Parameter(0.1 * torch.cat([angles.sin(), angles.cos()], 1), False)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next character."""
        x = self.blocks(self.embedding(windows[:, :-1]) + self.positions)
        logits = self.head(self.norm(x))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
