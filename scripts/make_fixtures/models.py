"""Tiny seeded models of each architecture, with the logits that transformers gives."""

import random
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 288
LLAMA_3_ROPE = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
}  # fmt: skip
OPTIONS: dict[str, dict[str, Any]] = {
    "llama": {"hidden_size": 64, "tie_word_embeddings": True, "rope_parameters": LLAMA_3_ROPE},
    "mistral": {"hidden_size": 32, "head_dim": 16, "sliding_window": None},
    "qwen2": {"hidden_size": 32, "tie_word_embeddings": True},
    "qwen3": {"hidden_size": 32, "head_dim": 16, "tie_word_embeddings": True},
}


def tiny(model_type: str, **options: Any) -> Any:
    """A model whose norms and biases are random too, so that leaving one out shows."""
    torch.manual_seed(0)
    sizes = {
        "vocab_size": VOCABULARY, "num_hidden_layers": 2, "intermediate_size": 64,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    }  # fmt: skip
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | options))
    for name, parameter in model.named_parameters():
        parameter.data = 0.12 * torch.randn(parameter.shape) + ("norm" in name)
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


def write(root: Path) -> None:
    text = sample_text()
    (root / "text.txt").write_text(text, "utf-8")
    tokens, logits = torch.arange(512)[None] ** 2 % 283, {}
    for model_type, options in OPTIONS.items():
        folder = root / "models" / model_type
        tiny(model_type, **options).save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logits[model_type] = model(tokens).logits[0, ::73].detach().contiguous()
    train_tokenizer(text).save_pretrained(root / "models/llama")
    save_file(logits, root / "models/logits.safetensors")
