"""Tiny forms of the models of transformers and diffusers, and of PEFT's methods."""

import contextlib
import dataclasses

import diffusers
import peft
import torch
import transformers
from transformers.models.auto import modeling_auto

from frameworks import tiny_unet

_TASKS = (
    "CAUSAL_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "IMAGE_TEXT_TO_TEXT",
    "SPEECH_SEQ_2_SEQ",
    "CTC",
    "IMAGE_CLASSIFICATION",
)
_WIDTHS = "hidden_size d_model n_embd embed_dim dim embedding_size projection_dim out_hidden_size"
_INNER = """intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff
    encoder_ffn_dim decoder_ffn_dim ffn_hidden_size shared_intermediate_size
    intermediate_size_mlp"""
_LAYERS = (
    "num_hidden_layers num_layers n_layer encoder_layers decoder_layers num_decoder_layers depth"
)
_HEADS = """num_attention_heads num_key_value_heads n_head num_heads encoder_attention_heads
    decoder_attention_heads"""
_EXPERTS = "num_local_experts num_experts n_routed_experts moe_num_experts"
_SIZES = {
    **dict.fromkeys(_WIDTHS.split(), 32),
    **dict.fromkeys(_INNER.split(), 24),
    **dict.fromkeys(_LAYERS.split(), 2),
    **dict.fromkeys(_HEADS.split(), 2),
    **dict.fromkeys(_EXPERTS.split(), 3),
    "head_dim": 16,
    "vocab_size": 64,
    "first_k_dense_replace": 1,
    "pad_token_id": 0,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "max_position_embeddings": 64,
}
_MOST_PARAMETERS = 20_000_000

TRANSFORMERS = sorted(
    {
        name
        for task in _TASKS
        for names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values()
        for name in ([names] if isinstance(names, str) else names)
    }
)


def _shrink(config):
    layers = vars(config).get("num_hidden_layers")
    for key, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            _shrink(value)
        elif type(value) is int and key in _SIZES:
            vars(config)[key] = _SIZES[key]
        elif isinstance(value, list) and len(value) == layers and "layer" in key:
            vars(config)[key] = [value[0], value[-1]]
    return config


def tiny_transformer(name):
    """Raises for one that these rules do not make tiny, or break."""
    kind = getattr(transformers, name)
    config = _shrink(kind.config_class())
    with torch.device("meta"):
        size = sum(one.numel() for one in kind(config).state_dict().values())
    assert size < _MOST_PARAMETERS, "it stays large"
    return kind(config)


_BLOCKS = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1}
_ONE_LAYER = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
DIFFUSERS = {
    "UNet2DConditionModel": tiny_unet,
    "UNet2DModel": lambda: diffusers.UNet2DModel(
        down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), **_BLOCKS
    ),
    "AutoencoderKL": lambda: diffusers.AutoencoderKL(**_BLOCKS),
    "VQModel": lambda: diffusers.VQModel(**_BLOCKS),
    "AutoencoderTiny": diffusers.AutoencoderTiny,
    "ControlNetModel": lambda: diffusers.ControlNetModel(
        down_block_types=("CrossAttnDownBlock2D",), cross_attention_dim=8, **_BLOCKS
    ),
    "DiTTransformer2DModel": lambda: diffusers.DiTTransformer2DModel(**_ONE_LAYER),
    "PixArtTransformer2DModel": lambda: diffusers.PixArtTransformer2DModel(**_ONE_LAYER),
    "SD3Transformer2DModel": lambda: diffusers.SD3Transformer2DModel(**_ONE_LAYER),
    "FluxTransformer2DModel": lambda: diffusers.FluxTransformer2DModel(
        num_single_layers=1, **_ONE_LAYER
    ),
    "CogVideoXTransformer3DModel": lambda: diffusers.CogVideoXTransformer3DModel(**_ONE_LAYER),
    "WanTransformer3DModel": lambda: diffusers.WanTransformer3DModel(ffn_dim=8, **_ONE_LAYER),
}


def tiny_llama(**options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=23, num_attention_heads=2, **sizes, **options)
    return transformers.LlamaForCausalLM(config)


def tiny_mixtral():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=23, **sizes, **heads)
    )


PEFT_METHODS = sorted(kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING)


def tiny_adapted(method):
    """With weights that training would have moved."""
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    known = {
        "task_type": "CAUSAL_LM",
        "target_modules": ".*[qv]_proj",
        "feedforward_modules": "none",
        **dict.fromkeys(("num_virtual_tokens", "adapter_len", "r", "oft_block_size"), 4),
        **dict.fromkeys(("block_size", "group_size", "vector_length", "n_frequency"), 4),
        "total_step": 9,
        "adapter_layers": 1,
        "encoder_hidden_size": 8,
        "token_indices": [1, 3],
    }
    known |= {
        "ADAPTION_PROMPT": {"target_modules": None},
        "LN_TUNING": {"target_modules": ["norm"]},
        "OFT": {"r": 0},
        "PREFIX_TUNING": {"prefix_projection": True},
        "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"]},
    }.get(method, {})
    fields = {field.name for field in dataclasses.fields(kind)}
    model = peft.get_peft_model(
        tiny_llama(), kind(**{key: known[key] for key in fields & {*known}})
    )
    with torch.no_grad(), contextlib.suppress(RuntimeError):
        for parameter in filter(lambda one: one.requires_grad, model.parameters()):
            parameter += 0.1 * torch.rand_like(parameter)
    return model
