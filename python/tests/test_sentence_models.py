"""Folders of sentence-transformers, run by it."""

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import microscale as ms
from support import LLAMA, run_next_line

TEXTS = ["a cat sat", "the licence of this work"]


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    return transformers.BertModel(
        transformers.BertConfig(vocab_size=288, num_hidden_layers=2, **sizes)
    )


def decoder():
    return transformers.AutoModel.from_pretrained(LLAMA, dtype=torch.float32)


@pytest.mark.filterwarnings("ignore:vLLM is left out")
@pytest.mark.parametrize("format", ["mxfp4", "mxfp6", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("make", [bert, decoder])
def test_it_encodes_with_no_option_as_the_decoded_model_does(tmp_path, make, format):
    inner, source, out = (tmp_path / name for name in ["inner", "source", "out"])
    make().save_pretrained(inner)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{LLAMA}/tokenizer.json")
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    tokenizer.save_pretrained(inner)
    parts = [modules.Transformer(str(inner)), modules.Pooling(64), modules.Dense(64, 8)]
    SentenceTransformer(modules=parts).save(str(source), create_model_card=False)

    report = ms.quantize_checkpoint(source, out, format)
    assert report.loaded_by[0] == "sentence-transformers"
    decoded = ms.dequantize_checkpoint(out, tmp_path / "plain")
    found, expected = (run_next_line(own)["model"].encode(TEXTS) for own in [report, decoded])
    # compressed-tensors decodes NVFP4 through bf16.
    assert abs(found - expected).max() <= (0.01 if format == "nvfp4" else 0)
