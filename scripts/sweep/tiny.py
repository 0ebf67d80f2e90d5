"""A tiny random model of any family, from transformers' own classes."""

import copy
import inspect
from typing import Any

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

VOCABULARY = 384
HIDDEN = 128
TOKENS = [1 + position**2 % 283 for position in range(40)]
TASKS = ["ForImageTextToText", "ForMaskedLM", "ForSpeechSeq2Seq", "ForSeq2SeqLM", "ForCausalLM", ""]

# A setting is replaced only in the configs that have it. No expert's matrix is square, and every
# row holds whole blocks of every format.
SIZES: dict[str, Any] = {
    "vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY,
    "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0,
    "hidden_size": HIDDEN, "n_embd": HIDDEN, "d_model": HIDDEN, "word_embed_proj_dim": HIDDEN,
    "num_hidden_layers": 4, "n_layer": 4, "n_layers": 4, "num_layers": 4, "encoder_layers": 4,
    "decoder_layers": 4, "encoder_attention_heads": 4, "decoder_attention_heads": 4,
    "encoder_ffn_dim": 192, "decoder_ffn_dim": 192, "d_ff": 192, "decoder_start_token_id": 0,
    "num_attention_heads": 4, "n_head": 4, "n_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
    "max_position_embeddings": 512, "query_pre_attn_scalar": 32,
    "intermediate_size": 192, "intermediate_size_mlp": 192, "ffn_dim": 192, "ffn_hidden_size": 192,
    "moe_intermediate_size": 192, "shared_expert_intermediate_size": 64,
    "shared_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64,
    "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "moe_num_experts": 4,
    "num_experts_per_tok": 2, "num_experts_per_token": 2, "moe_k": 2, "moe_topk": 2,
    "n_group": 1, "topk_group": 1, "n_shared_experts": 1,
    "first_k_dense_replace": 1, "num_dense_layers": 1,
    "q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16,
    "v_head_dim": 32, "index_n_heads": 4, "index_head_dim": 32,
    "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "mamba_n_heads": 8, "mamba_num_heads": 8, "mamba_d_head": 32,
    "mamba_head_dim": 32, "mamba_d_state": 16, "ssm_state_size": 16, "mamba_d_ssm": 256,
    "n_groups": 1, "mamba_chunk_size": 16, "chunk_size": 16, "hidden_size_per_layer_input": 64,
}  # fmt: skip
TOWER_SIZES: dict[str, Any] = {
    "hidden_size": 64, "embed_dim": 64, "intermediate_size": 128, "num_hidden_layers": 3,
    "depth": 3, "num_attention_heads": 2, "num_key_value_heads": 2, "num_heads": 2, "head_dim": 32,
    "out_hidden_size": HIDDEN, "deepstack_visual_indexes": [1], "fullatt_block_indexes": [1],
    "vision_output_dim": 64, "projector_input_dim": 64, "projector_output_dim": 64,
    "position_embedding_size": 64,
}  # fmt: skip


def shrunk(config: Any, sizes: dict[str, Any]) -> dict[str, Any]:
    accepted = inspect.signature(type(config).__init__).parameters
    settings = {key: value for key, value in sizes.items() if key in accepted}
    if "kv_lora_rank" in settings:
        # Latent attention has no shared key heads, and derives the length of a head.
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        settings.pop("head_dim", None)
    return settings


def config_of(model_type: str, options: dict[str, Any]) -> Any:
    """`options` are the language model's, but for those under "whole" and "vision_config"."""
    usual, options = CONFIG_MAPPING[model_type](), copy.deepcopy(options)
    parts, of_tower = options.pop("whole", {}), options.pop("vision_config", {})
    if "text_config" not in usual.sub_configs:
        return AutoConfig.for_model(model_type, **shrunk(usual, SIZES) | options)
    for name in usual.sub_configs:
        part = getattr(usual, name)
        if part is None and name == "vision_config":
            part = usual.sub_configs[name]()
        if part is not None:
            entry = (
                shrunk(part, SIZES) | options
                if name == "text_config"
                else shrunk(part, TOWER_SIZES) | of_tower
            )
            parts[name] = {"model_type": part.model_type} | entry
    return AutoConfig.for_model(model_type, **parts)


def has_model(model_type: str) -> bool:
    """The language model of a multimodal family may not stand alone."""
    if model_type not in CONFIG_MAPPING:
        return False
    is_part = model_type.endswith(("_text", "_text_model"))
    return not is_part or CONFIG_MAPPING[model_type] in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def auto_class(model_type: str) -> Any:
    config = CONFIG_MAPPING[model_type]
    classes = (getattr(transformers, f"AutoModel{task}") for task in TASKS)
    return next(auto for auto in classes if config in auto._model_mapping)


def build(model_type: str, options: dict[str, Any]) -> Any:
    """Norms and biases are random too, so that leaving one out shows."""
    config = config_of(model_type, options)
    with torch.device("meta"):
        size = auto_class(model_type).from_config(config).num_parameters()
    if size > 40e6:
        raise ValueError(f"{model_type} still has {size} parameters")
    torch.manual_seed(0)
    model = auto_class(model_type).from_config(config)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape)
        is_matrix = parameter.ndim > 1 and "conv" not in name and "A_log" not in name
        parameter.data = 0.06 * noise if is_matrix else parameter.data + 0.1 * noise
        if model_type.startswith("gemma4") and "k_norm" in name:
            # As in the published models, whose attention has no other scale.
            parameter.data /= 8
    return model.eval()


def outputs(model: Any) -> Any:
    """The logits for TOKENS, or what else a model makes of a fixed input: a row a position."""
    noise = torch.Generator().manual_seed(0)
    inputs: dict[str, Any] = {"input_ids": torch.tensor([TOKENS])}
    if model.main_input_name == "pixel_values" and "text_config" not in model.config.sub_configs:
        inputs = {"pixel_values": torch.randn(4, 3, 224, 224, generator=noise).to(model.dtype)}
    elif model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(1, 80, 3000, generator=noise).to(model.dtype)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.tensor([TOKENS])
    if model.can_generate():
        inputs["use_cache"] = False
    result = model(**inputs)
    return result.get("logits", result.get("last_hidden_state")).float().flatten(0, -2)
