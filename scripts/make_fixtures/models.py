"""Tiny seeded models of each architecture, with the logits that transformers gives."""

import random
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import load, save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 288
LLAMA_3_ROPE = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
}  # fmt: skip
LONG_ROPE = {
    "rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75, "factor": 4.0,
    "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 8.0],
}  # fmt: skip
# Each option is far from its usual value, so that ignoring it shows within a few tokens.
# A padding token must be within the vocabulary.
SMALL = {"hidden_size": 32, "intermediate_size": 32, "tie_word_embeddings": True}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN_MOE = SMALL | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = SMALL | {"head_dim": 16, "query_pre_attn_scalar": 7, "sliding_window": 20}
GRANITE = SMALL | {
    "attention_multiplier": 0.6, "embedding_multiplier": 3.0, "residual_multiplier": 0.7,
    "logits_scaling": 0.8,
}  # fmt: skip
OPTIONS: dict[str, dict[str, Any]] = {
    "llama": {"hidden_size": 64, "tie_word_embeddings": True, "rope_parameters": LLAMA_3_ROPE},
    "mistral": {"hidden_size": 32, "head_dim": 16, "sliding_window": None},
    "ministral": SMALL | {"head_dim": 16, "sliding_window": 20}
    | {"layer_types": ["full_attention", "sliding_attention"]},
    "qwen2": {"hidden_size": 32, "tie_word_embeddings": True},
    "qwen3": {"hidden_size": 32, "head_dim": 16, "tie_word_embeddings": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": SMALL | {"rope_parameters": LONG_ROPE, "sliding_window": 20, "pad_token_id": 0},
    "olmo2": SMALL,
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS,
    "granitemoehybrid": GRANITE | EXPERTS | {"layer_types": ["attention"] * 2, "mamba_n_heads": 4}
    | {"shared_intermediate_size": 64},
    "mixtral": SMALL | EXPERTS,
    "qwen2_moe": QWEN_MOE | {"shared_expert_intermediate_size": 64, "use_sliding_window": True}
    | {"sliding_window": 20},
    "qwen3_moe": QWEN_MOE | {"head_dim": 16, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "olmoe": SMALL | {"num_experts": 3, "num_experts_per_tok": 2, "clip_qkv": 1.0},
    "gpt_oss": SMALL | EXPERTS | {"head_dim": 16, "sliding_window": 20, "swiglu_limit": 0.8},
}  # fmt: skip


def tiny(model_type: str, **options: Any) -> Any:
    """A model whose norms and biases are random too, so that leaving one out shows."""
    torch.manual_seed(0)
    sizes = {
        "vocab_size": VOCABULARY, "num_hidden_layers": 2, "intermediate_size": 64,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    }  # fmt: skip
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | options))
    for name, parameter in model.named_parameters():
        is_near_one = "norm" in name and "gemma" not in model_type
        parameter.data = 0.12 * torch.randn(parameter.shape) + is_near_one
    return model.bfloat16().eval()


def sample_text() -> str:
    choose = random.Random(0).choice
    nouns = ["block", "scale", "tensor", "café", "kernel", "row", "exponent", "zero", "shard"]
    verbs = ["rounds", "holds", "follows", "clips", "shares", "doubles"]
    lines = (f"The {choose(nouns)} {choose(verbs)} {n} {choose(nouns)}s.\n" for n in range(150))
    return "".join(lines)


def train_tokenizer(text: str) -> Any:
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = bytewise(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<|end|>"], initial_alphabet=bytewise.alphabet()
    )
    tokenizer.train_from_iterator([text], trainer)
    template = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=template
    )


def write_text(root: Path) -> None:
    text = sample_text()
    (root / "text.txt").write_text(text, "utf-8")
    train_tokenizer(text).save_pretrained(root / "models/llama")


def write_model(model_type: str, root: Path) -> None:
    folder = root / "models" / model_type
    tiny(model_type, **OPTIONS[model_type]).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    tokens = torch.arange(50)[None] ** 2 % 283
    file = root / "models/logits.safetensors"
    logits = load(file.read_bytes()) if file.exists() else {}
    logits[model_type] = model(tokens).logits[0, ::7].detach().contiguous()
    save_file(logits, file)
