"""Tiny models of Hugging Face's architectures, and a batch for each rank and step."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

IMAGE, IMAGE_START, IMAGE_END, WORDS = 3, 4, 5, range(8, 67)
TOKENS = {"vocab_size": WORDS.stop, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Configs map these to their own names. An odd vocabulary gives uneven shards.
SIZES = TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
ROUTED = TEXT | {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
# The routers' auxiliary loss leaves the blocks through hooks. Expert 10 sorts before expert 2.
EXPERTS = ROUTED | {"num_local_experts": 11, "output_router_logits": True}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4, "first_k_dense_replace": 1}
T5 = SIZES | {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 0}
BART = TOKENS | {"d_model": 32, "decoder_start_token_id": 1}
for _side in ("encoder", "decoder"):
    BART |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 48}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
# An image of 8×8 pixels has four patches.
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 4, "image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 2, "num_heads": 2, "hidden_size": 32, "patch_size": 4}
QWEN_TOKENS = {"image_token_id": IMAGE, "video_token_id": 6}
QWEN_TOKENS |= {"vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
QWEN3_VISION = QWEN_VISION | {"intermediate_size": 48, "out_hidden_size": 32}
QWEN3_VISION |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
_RANDOMNESS = ("dropout", "pdrop", "layerdrop", "drop_path", "jitter")


@dataclass(frozen=True)
class Architecture:
    """Attributes:
    image: the way in which a vision-language model takes its pixels.
    in_bf16: settings without which the prepared model raises in bf16. The table marks such a row.
    """

    family: str
    auto: str
    settings: dict[str, Any]
    image: str | None = None
    in_bf16: dict[str, Any] = field(default_factory=dict)


def _causal(family: str, **models: dict[str, Any]) -> dict[str, Architecture]:
    return {name: Architecture(family, "CausalLM", each) for name, each in models.items()}


def _seq2seq(**models: dict[str, Any]) -> dict[str, Architecture]:
    return {name: Architecture("encoder-decoder", "Seq2SeqLM", s) for name, s in models.items()}


def _seeing(image: str, text: dict[str, Any], vision: dict[str, Any], **rest: Any) -> Architecture:
    settings = {"text_config": text, "vision_config": vision, "image_token_id": IMAGE} | rest
    return Architecture("vision-language", "ImageTextToText", settings, image)


ARCHITECTURES = {
    **_causal(
        "dense",
        llama=TEXT,
        mistral=TEXT | {"sliding_window": 4},
        qwen2=TEXT | {"tie_word_embeddings": True},
        qwen3=TEXT,
        gemma2=TEXT,
        gemma3_text=TEXT,
        phi3=TEXT,
        olmo2=TEXT,
        cohere=TEXT,
        gpt2=SIZES,
        gpt_neox=SIZES | {"intermediate_size": 48},
        gptj=SIZES | {"rotary_dim": 4},
        opt=SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 16},
        bloom=SIZES,
        falcon=SIZES | {"alibi": True},
    ),
    "bert": Architecture("dense", "MaskedLM", SIZES | {"intermediate_size": 48}),
    "modernbert": Architecture("dense", "MaskedLM", SIZES | {"intermediate_size": 48}),
    **_causal(
        "mixture of experts",
        mixtral=EXPERTS,
        qwen2_moe=EXPERTS | {"num_experts": 11, "shared_expert_intermediate_size": 24},
        qwen3_moe=EXPERTS,
        olmoe=EXPERTS,
        granitemoe=EXPERTS,
        gpt_oss=EXPERTS,
        deepseek_v3=ROUTED | LATENT | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1},
    ),
    **_seq2seq(
        t5=T5,
        mt5=T5,
        bart=BART,
        marian=BART | {"decoder_vocab_size": WORDS.stop},
        m2m_100=BART,
        switch_transformers=T5
        | {"num_experts": 8, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    ),
    "llava": _seeing("square", TEXT, VISION),
    "paligemma": _seeing("typed", TEXT, VISION, projection_dim=32, hidden_size=32),
    "gemma3": _seeing("typed", TEXT, VISION, mm_tokens_per_image=4),
    "idefics3": _seeing("several", TEXT, VISION, scale_factor=1),
    "qwen2_vl": _seeing(
        "patches",
        TEXT | {"rope_parameters": QWEN_ROPE},
        QWEN_VISION | {"embed_dim": 32},
        **QWEN_TOKENS,
    ),
    "qwen3_vl_moe": _seeing(
        "patches",
        ROUTED | {"num_experts": 4, "rope_parameters": QWEN_ROPE},
        QWEN3_VISION,
        **QWEN_TOKENS,
    ),
    **_causal(
        "state space",
        mamba=SIZES | {"state_size": 4},
        mamba2=SIZES
        | {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 2, "chunk_size": 8},
        falcon_mamba=SIZES | {"state_size": 4},
        jamba=EXPERTS
        | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
        bamba=TEXT | MAMBA | {"attn_layer_indices": [1]},
        qwen3_next=ROUTED | DELTA | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    ),
}
# Its router would cast its own weight to fp32 in each forward.
ARCHITECTURES["switch_transformers"] = replace(
    ARCHITECTURES["switch_transformers"], in_bf16={"router_dtype": "bfloat16"}
)


def build(name: str, dtype: torch.dtype = torch.float32) -> Any:
    """In fp32, for training in `dtype`. Every process builds the same, without dropout."""
    architecture = ARCHITECTURES[name]
    settings = architecture.settings | (architecture.in_bf16 if dtype == torch.bfloat16 else {})
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(settings))
    for part in (config, *(getattr(config, key) for key in config.sub_configs)):
        for key, value in vars(part).items():
            if isinstance(value, float) and any(word in key for word in _RANDOMNESS):
                setattr(part, key, 0.0)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{architecture.auto}").from_config(config).train()


def with_values(name: str, dtype: torch.dtype = torch.float32) -> Any:
    """Some weights start at zero, which would leave the layers before them without a gradient."""
    model = build(name, dtype)
    for parameter in model.parameters():
        if parameter.requires_grad and not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    return model


def batch(name: str, step: int, rank: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """Each rank has its own length, and pads one of its two rows."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    tokens = torch.randint(WORDS.start, WORDS.stop, (2, 10 + rank), generator=generator)
    tokens[1, -2:] = TOKENS["pad_token_id"]
    inputs = {"input_ids": tokens, "attention_mask": (tokens != TOKENS["pad_token_id"]).long()}
    image = ARCHITECTURES[name].image
    # First one node has no image and the other has one, then each node has some, then neither.
    if image and rank in ({0}, {1, 2, 3}, set())[step % 3]:
        tokens[0, 1:7] = torch.tensor([IMAGE_START, *[IMAGE] * 4, IMAGE_END])
        shapes = {"several": (1, 1, 3, 8, 8), "patches": (16, 3 * 2 * 4 * 4)}
        pixels = torch.randn(shapes.get(image, (1, 3, 8, 8)), generator=generator)
        inputs["pixel_values"] = pixels.to(dtype)
        if image == "patches":
            inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
            inputs["mm_token_type_ids"] = (tokens == IMAGE).int()
    if image == "typed":
        inputs["token_type_ids"] = (tokens == IMAGE).long()
    return inputs | {"labels": tokens.where(tokens >= WORDS.start, -100)}
