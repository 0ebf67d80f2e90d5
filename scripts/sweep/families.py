"""The models of the sweep: every family in the catalog, and what their tiny configs need."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweep.tiny import has_model


@dataclass
class Subject:
    """A family, or after a colon a variant of it."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def model_type(self) -> str:
        return self.name.partition(":")[0]

    @property
    def is_core(self) -> bool:
        """Whether it goes through every combination, and not only through each choice."""
        return any(name.partition(":")[0] == self.model_type for name in OPTIONS)

    @property
    def is_for_gpus(self) -> bool:
        """Whether it goes through the GPUs' recipes and the vendors' layouts instead."""
        return self.name.endswith((":gpus", ":fp8"))

    @property
    def is_saved_as_loaded(self) -> bool:
        """Whether it has the names and fused experts that transformers holds in memory."""
        return self.name.endswith(":fused")


def rope(kind: str = "default", **settings: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | settings}


def layers(*kinds: str) -> dict[str, Any]:
    return {"layer_types": list(kinds) * (4 // len(kinds))}


ORIGINAL = {"original_max_position_embeddings": 64}
YARN = rope("yarn", factor=8.0, **ORIGINAL)
LLAMA_3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
LINEAR = rope("linear", factor=4.0)
STRETCHES = [1 + pair / 4 for pair in range(12)]
LONG = rope("longrope", short_factor=STRETCHES, long_factor=STRETCHES, partial_rotary_factor=0.75)
MULTI_AXIS = rope(mrope_section=[4, 6, 6])
WINDOWS = {"sliding_window": 8} | layers("sliding_attention", "full_attention")
TIED = {"tie_word_embeddings": True}
SQUARE_PICTURES = {"vision_config": {"image_size": 256}}
WIDE_HEADS = {"head_dim": 64}
# Every matrix fills tiles of 128.
TILED = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
TILED_EXPERTS = TILED | {"moe_intermediate_size": 256}
GRANITE = {
    "attention_multiplier": 0.25, "embedding_multiplier": 6.0, "residual_multiplier": 0.5,
    "logits_scaling": 3.0,
}  # fmt: skip
# Published configs have these, and the other engines read them.
DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
GEMMA_3_ROPE = {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }
}
GEMMA_4 = {
    "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 192,
    "global_head_dim": 64,
} | WINDOWS  # fmt: skip
NEMOTRON = {"layers_block_type": ["mamba", "moe", "attention", "moe"]}
LATENT_YARN = rope("yarn", factor=8.0, mscale=1.0, mscale_all_dim=1.0, **ORIGINAL)
LFM_2 = {"block_dim": 128, "conv_dim": 128, "block_auto_adjust_ff_dim": False}
DBRX = {
    "attn_config": {"kv_n_heads": 2, "rope_theta": 500.0, "clip_qkv": 8.0},
    "ffn_config": {"ffn_hidden_size": 192, "moe_num_experts": 4, "moe_top_k": 2},
}

OPTIONS: dict[str, dict[str, Any]] = {
    "afmoe": WINDOWS | {
        "score_func": "sigmoid", "route_norm": True, "global_attn_every_n_layers": 2, "n_group": 1,
        "topk_group": 1,
    },
    "cohere2": WINDOWS,
    "dbrx": DBRX,
    "deepseek_v2": rope("yarn", factor=8.0, mscale=0.7, mscale_all_dim=0.7, **ORIGINAL),
    "deepseek_v2:unscaled": {},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v3:fp8": DEEPSEEK | TILED_EXPERTS | {"q_lora_rank": 128, "kv_lora_rank": 128},
    "deepseek_v32": DEEPSEEK,
    "gemma2": WINDOWS | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0},
    "gemma2:scalar": {"query_pre_attn_scalar": 8},
    "gemma3": WINDOWS | GEMMA_3_ROPE | SQUARE_PICTURES | {"whole": {"mm_tokens_per_image": 16}},
    "gemma3_text": WINDOWS | GEMMA_3_ROPE | WIDE_HEADS,
    "gemma4": GEMMA_4 | {"vision_config": {"use_clipped_linears": True, "standardize": True}},
    "gemma4_text:shared": WINDOWS | {
        "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "global_head_dim": 64,
        "final_logit_softcapping": 2.0,
    },
    "gemma4_text:keys": WINDOWS | {
        "attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 64,
        "hidden_size_per_layer_input": 0,
    },
    "idefics3": SQUARE_PICTURES,
    "smolvlm": SQUARE_PICTURES,
    "nemotron_h": NEMOTRON,
    "nemotron_h:dense": {"layers_block_type": ["mamba", "mlp", "attention", "mlp"], "n_groups": 2},
    "nemotron_h:mtp": NEMOTRON,
    "nemotron_h:latent": NEMOTRON | {"moe_latent_size": 64},
    "deepseek_v3:yarn": DEEPSEEK | LATENT_YARN | {
        "q_lora_rank": None, "n_group": 2, "topk_group": 1, "n_routed_experts": 8,
    },
    "qwen3_5_text:wide": TILED | TIED | {
        "layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 8,
        "linear_num_key_heads": 4,
    },
    "gemma4_text": GEMMA_4,
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": DEEPSEEK | {"first_k_dense_replace": 1},
    "glm4v": rope(mrope_section=[4, 6, 6]),
    "glm4v_moe": rope(mrope_section=[2, 3, 3], partial_rotary_factor=0.5) | {
        "head_dim": 32, "use_qk_norm": False,
    },
    "glm_moe_dsa": DEEPSEEK,
    "gpt_oss": WINDOWS | WIDE_HEADS | {"max_position_embeddings": 131072},
    "gptj": {"rotary_dim": 16},
    "granite": GRANITE,
    "granitemoe": GRANITE | TIED,
    "granitemoe:fused": GRANITE,
    "granitemoehybrid": GRANITE | layers("mamba", "attention"),
    "granitemoehybrid:dense": GRANITE | layers("attention") | {
        "num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope",
    },
    "granitemoehybrid:nope": GRANITE | layers("attention"),
    "hy_v3": {
        "first_k_dense_replace": 1, "expert_hidden_dim": 192, "qk_norm": True, "route_norm": True,
        "num_shared_experts": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 32},
    "lfm2": layers("conv", "full_attention") | LFM_2,
    "lfm2_vl": layers("conv", "full_attention") | LFM_2,
    "lfm2_moe": layers("conv", "full_attention"),
    "llama": rope(),
    "llama:biases": {"attention_bias": True, "mlp_bias": True} | TIED | LLAMA_3,
    "llama:gpus": TILED | WIDE_HEADS,
    "llama:wide": {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64},
    "llama:yarn": YARN | WIDE_HEADS,
    "llama4": {"num_experts_per_tok": 1},
    "minimax": {"block_size": 16},
    "mamba2": {"num_heads": 8},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "mistral": {"sliding_window": None},
    "mistral:window": {"sliding_window": 8},
    "mistral:long_window": {"sliding_window": 300},
    "mixtral:fused": {},
    "qwen3_5:mtp": {},
    "qwen3_5_moe:mtp": {},
    # Its router's near ties would carry on through the recurrent state.
    "qwen3_next": {"num_experts_per_tok": 4},
    "qwen3_next:mtp": {},
    "glm4_moe:mtp": {"head_dim": 32},
    "glm4_moe_lite:mtp": DEEPSEEK | {"first_k_dense_replace": 1},
    "olmoe": {"num_key_value_heads": 4},
    "phi3:longrope": LONG | ORIGINAL | TIED,
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen2:yarn": YARN | TIED,
    "qwen2:linear": LINEAR,
    "qwen2_5_vl": MULTI_AXIS,
    "qwen2_moe:tied": TIED,
    "qwen2_vl": MULTI_AXIS | {"vision_config": {"hidden_size": 128}},
    "qwen3": WIDE_HEADS | TIED,
    "qwen3:yarn": rope("yarn", factor=8.0, attention_factor=1.5, **ORIGINAL),
    "qwen3_5_moe:fused": {},
    "qwen3_5_moe:gpus": TILED_EXPERTS | WIDE_HEADS | {
        "layer_types": ["linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 128,
    },
    "qwen3_moe:gpus": TILED_EXPERTS | WIDE_HEADS,
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_moe:fused": {"norm_topk_prob": True} | YARN,
    "qwen3_vl_moe": {"norm_topk_prob": True},
}  # fmt: skip

# llama.cpp's converter fails on these, or writes what llama.cpp then computes otherwise. For
# Granite without Mamba, it has keys for Mamba and always RoPE.
UNLIKE_CONVERTER = {
    "granitemoe:fused", "mixtral:fused", "lfm2_vl", "mistral:long_window", "qwen2_moe:tied",
    "qwen3:yarn", "granitemoehybrid:dense", "granitemoehybrid:nope",
}  # fmt: skip

# Those that CI runs.
QUICK = ["llama:biases", "granitemoe", "qwen3_moe", "gemma3", "llama4", "gpt_oss", "phi3:longrope"]
QUICK += ["qwen3_5:mtp", "llama:wide", "granitemoehybrid:dense", "llama:gpus", "qwen3_moe:gpus"]


def named(name: str) -> Subject:
    return Subject(name, OPTIONS.get(name, {}))


def in_catalog() -> list[Subject]:
    """The model types of the catalog that transformers has a model of, and their variants."""
    lists = re.findall(r"model_types: &\[(.*?)\]", Path("src/family/catalog.rs").read_text(), re.S)
    kinds = {kind for text in lists for kind in re.findall(r'"(.+?)"', text)}
    variants = {name for name in OPTIONS if name.partition(":")[0] in kinds}
    return [named(name) for name in sorted(variants | set(filter(has_model, kinds)))]
