"""torchtitan's Llama 3 debug model, set up so that it needs no GPU and no download."""

from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.components.data import ConcatThenSplitPackingConfig, SingleDatasetConfig
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import Configurable
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.attention import InnerAttention
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

CONTEXT = 32


class Sums(Configurable):
    """A data set of texts such as "12 + 30 = 42"."""

    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config: Config) -> None:
        self._texts = [f"{a} + {b} = {a + b}" for a in range(100) for b in range(100)]

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> dict[str, str]:
        return {"text": self._texts[index]}


class Bytes(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config: Config, tokenizer_path: str) -> None:
        super().__init__()
        self.eos_id = ord("\n")

    def encode(self, text: str, **_: bool) -> list[int]:
        return list(f"{text}\n".encode())

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def get_vocab_size(self) -> int:
        return 256


class PlainAttention(InnerAttention):
    """Neither of torchtitan's own, flex and varlen, has a backward on the CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        def build_attention_metadata(self, positions: torch.Tensor, **_: Any) -> torch.Tensor:
            """A token sees the earlier ones of its own text."""
            texts = (positions == 0).cumsum(0)
            return (texts[:, None] == texts).tril()

    def __init__(self, config: Config) -> None:
        super().__init__()

    def forward(
        self,
        q_THK: torch.Tensor,
        k_THK: torch.Tensor,
        v_THV: torch.Tensor,
        *,
        attention_metadata: torch.Tensor,
        **options: Any,
    ) -> torch.Tensor:
        query, key, value = (one.transpose(0, 1) for one in (q_THK, k_THK, v_THV))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, attention_metadata, **options).transpose(0, 1)


def debug_model(**parallelism: Any) -> Trainer.Config:
    layout = ParallelismConfig(**parallelism)
    config = llama3_debugmodel(CONTEXT, parallelism=layout, attn_backend="flex")
    for layer in config.model.layers:
        sharding = layer.attention.inner_attention.sharding_config
        layer.attention.inner_attention = PlainAttention.Config(sharding_config=sharding)
    config.model.local_compile_regions = []
    config.hf_assets_path = "."
    config.tokenizer = Bytes.Config()
    texts = SingleDatasetConfig(source=Sums.Config(), processor=TextProcessor.Config())
    config.dataloader.dataset = ConcatThenSplitPackingConfig(dataset=texts)
    config.dataloader.shuffle = True
    config.training.num_tokens_per_microbatch_per_dp_rank = 2 * CONTEXT
    config.training.mixed_precision_param = "float32"
    config.metrics.disable_color_printing = True
    config.debug.seed = 0
    return config
