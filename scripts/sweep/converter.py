"""Whether our dense GGUF has the tensors and keys that llama.cpp's converter writes.

Usage: python converter.py LLAMA_CPP SOURCE OURS [MMPROJ]. It prints each difference. It has a
process of its own, since the converter brings its own `gguf` package.
"""

import contextlib
import copy
import importlib
import io
import json
import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file

# Keys that say nothing of what is computed.
IDLE = ("general.", "GGUF.", "tokenizer.")
# It is read only beside a scaling.
ORIGINAL_CONTEXT = "phi3.rope.scaling.original_context_length"
# The converter knows these families only as they are published, within or as another class.
CLASSES = {
    "smolvlm": "LlamaForCausalLM", "idefics3": "LlamaForCausalLM",
    "kimi_k25": "DeepseekV3ForCausalLM", "mistral4": "Mistral3ForConditionalGeneration",
    "mistral3": "MistralForCausalLM",
}  # fmt: skip
RENAMED = {
    "gemma3": ("vision_tower.", "vision_tower.vision_model."),
    "kimi_k25": ("model.blocks.", "model.layers."),
}
LETTERS: dict[Any, Any] = {"linear_attention": "M", "full_attention": "*", "mlp": "-"}
# Where the converter departs from transformers, and llama.cpp agrees with it on our file.
MISTAKES = ("v.token_embd.img_break", "qwen35.full_attention_interval")


def differences(gguf: Any, theirs: Any, ours: Any) -> Iterator[str]:
    tensors = {tensor.name: tensor for tensor in ours.tensors}
    for expected in theirs.tensors:
        if (found := tensors.pop(expected.name, None)) is None:
            yield f"{expected.name} is missing"
            continue
        left, right = (gguf.dequantize(each.data, each.tensor_type) for each in [expected, found])
        if left.shape != right.shape or not np.allclose(left, right, rtol=1e-3, atol=1e-6):
            yield f"{expected.name} {right.shape} is not the converter's {left.shape}"
        elif expected.tensor_type.name == "F32" != found.tensor_type.name:
            yield f"{expected.name} is not in F32"
    yield from (f"{name} is not the converter's" for name in tensors)
    for key, field in theirs.fields.items():
        if key == ORIGINAL_CONTEXT and "phi3.rope.scaling.type" not in ours.fields:
            continue
        if not key.startswith(IDLE) or key == "general.architecture":
            expected, found = field.contents(), key in ours.fields and ours.fields[key].contents()
            if expected != found:
                yield f"{key} is {found}, not {expected}"


def publish(source: Path, folder: Path) -> dict[str, Any]:
    """Copies a model, with what transformers saves otherwise as the converter expects it."""
    shutil.copytree(source, folder)
    config = json.loads((source / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":
        kinds = config["layer_types"]
        config["layer_types"] = ["mamba" if "linear" in kind else "attention" for kind in kinds]
    if "mlp" in config.get("layers_block_type", []):
        config["hybrid_override_pattern"] = "".join(
            LETTERS[kind] for kind in config["layers_block_type"]
        )
    if "hybrid_override_pattern" in config or config.get("enable_moe_block") is False:
        config = {key: config[key] for key in config if not re.search("expert|^moe|_group$", key)}
    (folder / "config.json").write_text(json.dumps(config))
    saved, published = RENAMED.get(config["model_type"], ("", ""))
    tensors = load_file(folder / "model.safetensors")
    tensors = {name.replace(saved, published): values for name, values in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return config


def main(home: str, source: str, *files: str) -> None:
    sys.path[:0] = [home, f"{home}/gguf-py"]
    logging.disable(logging.ERROR)
    gguf, conversion = map(importlib.import_module, ["gguf", "conversion"])
    # It knows tokenizers by a hash, and would refuse ours.
    conversion.TextModel.prepare_metadata = conversion.ModelBase.prepare_metadata
    has_mtp = any(".nextn." in tensor.name for tensor in gguf.GGUFReader(files[0]).tensors)
    conversion.ModelBase.no_mtp = not has_mtp
    work = tempfile.TemporaryDirectory()
    folder, theirs = Path(work.name, "model"), Path(work.name, "theirs.gguf")
    config = publish(Path(source), folder)
    conversion.ModelBase.load_hparams = staticmethod(lambda *_, **__: copy.deepcopy(config))
    whole = config["architectures"][0]
    names = CLASSES.get(config["model_type"], whole), whole
    for is_mmproj, name, ours in zip([False, True], names, files, strict=False):
        converter = conversion.get_model_class(name, mmproj=is_mmproj)
        with contextlib.redirect_stderr(io.StringIO()):
            converter(folder, gguf.LlamaFileType.MOSTLY_BF16, theirs).write()
        for line in differences(gguf, gguf.GGUFReader(theirs), gguf.GGUFReader(ours)):
            if not line.startswith(MISTAKES):
                print(line)
    work.cleanup()


if __name__ == "__main__":
    main(*sys.argv[1:])
