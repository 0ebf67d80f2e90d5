"""Whichever key of a config changes, we compute what transformers does, or refuse."""

import inspect
import json
import re
import shutil
import sys
import warnings
from pathlib import Path

import mlx.core as mx
import mlx_lm.utils
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import microscale as ms
from support import LLAMA

FAMILIES = sorted(path.parent.name for path in Path("fixtures/models").glob("*/config.json"))
TEXT = "fixtures/text.txt"
LENGTH = 48
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
ABSENT = object()

#: Values for the keys whose own value suggests no other.
CHOICES = {
    "hidden_act": ["gelu"],
    "hidden_activation": ["silu"],
    "is_causal": [False],
    "sliding_window": [9],
    "sliding_window_pattern": [1, 2],
    "max_window_layers": [1],
    "attention_chunk_size": [8],
    "layer_types": [["sliding_attention", "full_attention"], ["full_attention"] * 2],
    "num_kv_shared_layers": [1],
    "kv_sharing_modes": [["none", "reuse"]],
    "number_of_conv_states": [2],
    "per_layer_config": [{"1": {"rms_norm_eps": 0.5}}],
    "rms_norm_eps": [0.3],
    "rope_theta": [70.0],
    "rope_local_base_freq": [70.0],
    "partial_rotary_factor": [0.5],
    "original_max_position_embeddings": [24],
    "rope_scaling": [YARN, {"type": "linear", "factor": 3.0, "rope_theta": 70.0}],
    "rope_parameters": [
        {"rope_type": "default", "rope_theta": 70.0, "partial_rotary_factor": 0.5},
        {"rope_type": "dynamic", "factor": 2.0},
        YARN,
        YARN | {"truncate": False},
        YARN | {"beta_fast": 2.0, "mscale": 2.0, "mscale_all_dim": 0.5},
    ],
    "position_embedding_type": ["rope", "nope"],
    "mlp_only_layers": [[1]],
    "clip_qkv": [0.3],
    "attn_logit_softcapping": [0.3],
    "final_logit_softcapping": [0.3],
    "use_bidirectional_attention": [True],
}
#: Keys that only matter together.
TOGETHER = [
    {
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
        "layer_types": ABSENT,
    },
    {"use_sliding_window": False, "sliding_window": 9, "layer_types": ABSENT},
    {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    {"sliding_window_pattern": 1, "layer_types": ABSENT},
    {"rope_parameters": YARN, "original_max_position_embeddings": 24},
    {"rope_parameters": ABSENT, "rope_scaling": YARN, "rope_theta": 70.0},
]


def stored_config(family):
    return json.loads(Path(f"fixtures/models/{family}/config.json").read_text())


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2 or 1]
    return []


def changes_of(family):
    """Each of its own keys left out, null or changed, and each key of any other family added."""
    entry = transformers.AutoConfig.from_pretrained(f"fixtures/models/{family}").to_dict()
    of_others = {key: value for other in FAMILIES for key, value in stored_config(other).items()}
    for key in stored_config(family).keys() - {"model_type", "architectures"}:
        yield from ({key: ABSENT}, {key: None})
    for key, value in (of_others | entry).items():
        if not key.endswith("_token_id") and not key.startswith(("output_", "mamba_")):
            yield from ({key: other} for other in other_values(value))
    for key, values in CHOICES.items():
        yield from ({key: value} for value in values)
    yield from TOGETHER


def logits_in_transformers(folder, ids):
    """`None` if it cannot run the model, or would make weights up."""
    try:
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        if any(not name.endswith("bias") for name in found["missing_keys"]):
            return None
        with torch.no_grad():
            return model(ids, use_cache=False, return_dict=True).logits[0]
    except Exception:
        return None


def unless_refused(work, *arguments, **options):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return work(*arguments, **options)
    except (ValueError, FileNotFoundError):
        return None


def our_perplexity(model):
    return ms.evaluate(model, model, text=TEXT, windows=1, window_len=LENGTH).ppl


def faults(source, out, ids):
    """What computes something else than transformers does."""
    expected = logits_in_transformers(source, ids)
    if expected is None:
        return
    perplexity = torch.nn.functional.cross_entropy(expected[:-1], ids[0, 1:]).exp().item()

    def differs(model):
        found = unless_refused(our_perplexity, model)
        return found is not None and found != pytest.approx(perplexity, rel=2e-5)

    if differs(source):
        yield "eval"
    gguf = out / "model.gguf"
    if unless_refused(ms.convert_checkpoint, source, gguf, force=True) and differs(gguf):
        yield "GGUF"

    # A quantized embedding would hand on bf16, whatever type the model is set to.
    keep = ["*embed_tokens", "*lm_head"]
    options = {"layout": "mlx", "format": "mxfp8", "keep": keep, "force": True}
    report = unless_refused(ms.quantize_checkpoint, source, out / "mlx", **options)
    if report and "mlx-lm" in report.loaded_by:
        try:
            model = mlx_lm.utils.load_model(out / "mlx")[0]
            model.set_dtype(mx.float32)
            found = np.array(model(mx.array(ids.numpy())))[0]
        except Exception as error:
            yield f"mlx-lm: {error}"[:80]
            return
        if np.linalg.norm(found - expected.numpy()) > 2e-3 * expected.norm():
            yield "mlx-lm"


@pytest.mark.parametrize("family", FAMILIES)
def test_no_key_changes_the_model_unseen(family, tmp_path):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    # Weights that MXFP8 holds exactly, so that only the config can make mlx-lm differ.
    source, packed = tmp_path / "source", tmp_path / "packed"
    options = {"format": "mxfp8", "layout": "native"}
    unless_refused(ms.quantize_checkpoint, f"fixtures/models/{family}", packed, **options)
    ms.dequantize_checkpoint(packed, source)
    shutil.copy(f"{LLAMA}/tokenizer.json", source)
    tokenizer = tokenizers.Tokenizer.from_file(f"{LLAMA}/tokenizer.json")
    ids = torch.tensor([tokenizer.encode(Path(TEXT).read_text("utf-8")).ids[:LENGTH]])
    assert logits_in_transformers(source, ids) is not None and our_perplexity(source) > 1

    found = []
    for change in [{}, *changes_of(family)]:
        config = stored_config(family) | change
        config = {key: value for key, value in config.items() if value is not ABSENT}
        (source / "config.json").write_text(json.dumps(config))
        shown = {key: "absent" if value is ABSENT else value for key, value in change.items()}
        found += [f"{shown}: {fault}" for fault in faults(source, tmp_path, ids)]
    assert not found, "\n".join(found)


def test_every_key_that_transformers_reads_for_all_families_is_tried():
    modules = [sys.modules[f"transformers.{name}"] for name in ["masking_utils", "cache_utils"]]
    code = "".join(map(inspect.getsource, modules))
    read = set(re.findall(r'attr\(\w*config, "([a-z]\w+)"', code))
    assert "is_causal" in read
    assert read <= CHOICES.keys() | stored_config("llama").keys()
