"""A LoRA of the tiny Llama beside PEFT's merge of it, and state dicts from `torch.save`."""

import json
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM


def write_lora(root: Path) -> None:
    folder = root / "lora"
    base = AutoModelForCausalLM.from_pretrained(root / "models/llama", dtype=torch.float32)
    config = peft.LoraConfig(
        r=4,
        lora_alpha=6,
        target_modules=["q_proj", "k_proj"],
        layers_to_transform=[0],
        rank_pattern={"k_proj": 2},
        alpha_pattern={r"0\.self_attn\.q_proj": 3},
        use_rslora=True,
        init_lora_weights=False,
    )
    model = peft.get_peft_model(base, config)
    model.save_pretrained(folder / "adapter")
    (folder / "adapter/README.md").unlink()
    # PEFT lists a set, in an order that changes.
    path = folder / "adapter/adapter_config.json"
    settings = json.loads(path.read_text())
    settings["target_modules"].sort()
    path.write_text(json.dumps(settings, indent=2) + "\n")

    state = model.merge_and_unload().state_dict()
    names = [f"model.layers.0.self_attn.{leaf}.weight" for leaf in ["q_proj", "k_proj"]]
    save_file({name: state[name] for name in names}, folder / "merged.safetensors")


def write_pickles(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    shared = torch.randn(64, 3)
    state = {
        "model.strided.weight": shared.t(),
        "model.slice.weight": shared[2:4],
        "model.half.weight": torch.randn(2, 32).bfloat16(),
        "model.empty": torch.zeros(0),
        "model.steps": torch.tensor(7),
    }
    plain = {name: tensor.contiguous().clone() for name, tensor in state.items()}
    save_file(plain, folder / "expected.safetensors")
    torch.save(state, folder / "zipped.bin")
    torch.save(state, folder / "legacy.pth", _use_new_zipfile_serialization=False)
    run = {"model": state, "optimizer": {"exp_avg": torch.ones(2)}, "epoch": 3}
    torch.save(run, folder / "training.pt")


def write(root: Path) -> None:
    write_lora(root)
    write_pickles(root / "pickles")
