"""A small Llama that has learnt something, and two texts that it has not seen.

Calibration gains from what real activations have and a random model's lack: correlated channels,
and a few large ones. The text is this project's Rust source at one commit, a byte to a token.
"""

import shutil
import subprocess
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

COMMIT = "f5d2457"
STEPS, BATCH, WINDOW = 1200, 6, 512
SIZES = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 3, "head_dim": 32}


def source_files() -> list[str]:
    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words], encoding="utf-8")

    names = git("ls-tree", "-r", "--name-only", COMMIT, "src").split()
    texts = (git("show", f"{COMMIT}:{name}") for name in names)
    return ["".join(line.strip() + "\n" for line in text.splitlines()) for text in texts]


def train(config: AutoConfig, tokens: torch.Tensor) -> torch.nn.Module:
    model: torch.nn.Module = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=STEPS)
    windows = tokens.unfold(0, WINDOW, 1)
    for _ in range(STEPS):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def add_outliers(model: torch.nn.Module) -> None:
    """Gives each norm the outlier channels of a large model. The function stays the same."""
    for layer in model.get_submodule("model.layers").children():
        for norm, readers in [
            ("input_layernorm", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
            ("post_attention_layernorm", ["mlp.gate_proj", "mlp.up_proj"]),
        ]:
            channels = torch.randperm(SIZES["hidden_size"])[:3]
            layer.get_parameter(f"{norm}.weight")[channels] *= 4
            for reader in readers:
                layer.get_parameter(f"{reader}.weight")[:, channels] /= 4


def write(root: Path) -> None:
    folder, llama, files = root / "trained", root / "models/llama", source_files()
    seen = "".join(text for index, text in enumerate(files) if index % 10 > 1)
    tokens = Tokenizer.from_file(str(llama / "tokenizer.json")).encode(seen).ids
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1}
    model = train(AutoConfig.from_pretrained(llama, **SIZES, **heads), torch.tensor(tokens))
    add_outliers(model)
    model.bfloat16().save_pretrained(folder / "model")
    shutil.copy(llama / "tokenizer.json", folder / "model")
    for first, name in enumerate(["calibration.txt", "held-out.txt"]):
        (folder / name).write_text("".join(text[:700] for text in files[first::10]), "utf-8")
