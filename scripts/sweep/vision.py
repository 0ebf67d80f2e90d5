"""Whether llama.cpp, with the mmproj, makes of a picture what transformers does."""

from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from sweep import llama_cpp
from sweep.reference import check_outputs

COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
QWEN_2 = "Qwen2VL", COLOURS, (448, 224)
QWEN_3 = "Qwen2VL", COLOURS | {"patch_size": 16}, (448, 224)
WHOLE, SQUARE = {"longest_edge": 256}, {"height": 256, "width": 256}
SMOLVLM = "Idefics3", COLOURS | {"size": WHOLE, "max_image_size": WHOLE}, (256, 256)
#: Each family's image processor, its settings, and a size of picture that nothing resizes.
PROCESSORS: dict[str, tuple[str, dict[str, Any], tuple[int, int]]] = {
    "qwen2_vl": QWEN_2, "qwen2_5_vl": QWEN_2, "qwen3_vl": QWEN_3, "qwen3_vl_moe": QWEN_3,
    "qwen3_5": QWEN_3, "qwen3_5_moe": QWEN_3, "smolvlm": SMOLVLM, "idefics3": SMOLVLM,
    "gemma3": ("Gemma3", COLOURS | {"size": SQUARE, "image_seq_length": 16}, (256, 256)),
    "gemma4": ("Gemma4", {}, (960, 672)),
    "mistral3": ("Pixtral", COLOURS | {"patch_size": 32}, (448, 224)),
}  # fmt: skip


def processor_of(model_type: str) -> Any:
    name, settings, _ = PROCESSORS[model_type]
    return getattr(transformers, f"{name}ImageProcessor")(**settings)


def embeddings(model: Any, picture: Any) -> Any:
    """A row for each token, with Qwen's features for deeper layers beside the first."""
    inputs = dict(processor_of(model.config.model_type)(picture, return_tensors="pt"))
    inputs = {name: values for name, values in inputs.items() if not name.startswith("num_")}
    features = model.model.get_image_features(**inputs)
    deeper = features.get("deepstack_features") or []
    parts = [torch.cat([*part]) if isinstance(part, list | tuple) else part for part in
             [features.pooler_output, *deeper]]  # fmt: skip
    return torch.cat(parts, -1).flatten(0, -2)


def check(output: Path, mmproj: str, model: Any) -> None:
    size = width, height = PROCESSORS[model.config.model_type][2]
    noise = torch.Generator().manual_seed(0)
    coarse = torch.randint(256, (height // 4, width // 4, 3), generator=noise, dtype=torch.uint8)
    picture = Image.fromarray(coarse.numpy()).resize(size)
    expected = embeddings(model, picture)
    if model.config.model_type == "mistral3":
        rows = expected.view(height // 32, width // 32, -1)
        # The tokenizer's last token ends each row but the last.
        ends = model.get_input_embeddings().weight[-1].expand(len(rows), 1, -1)
        expected = torch.cat([rows, ends], 1).flatten(0, 1)[:-1]
    request = {"mmproj": mmproj, "size": size, "pixels": picture.tobytes().hex()}
    for build, found in llama_cpp.answers(output, **request).items():
        # The summary warns of that one.
        if (build, model.config.model_type) != ("older", "gemma4"):
            check_outputs(expected, torch.tensor(found), 0.03)
