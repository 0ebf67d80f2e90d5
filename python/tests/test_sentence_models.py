"""Folders of sentence-transformers, run by it."""

import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import microscale as ms
from support import LLAMA, run_next_line

TEXTS = ["a cat sat", "the licence of this work"]


def bert(kind=transformers.BertModel, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    return kind(transformers.BertConfig(vocab_size=288, num_hidden_layers=2, **sizes, **settings))


def decoder():
    return transformers.AutoModel.from_pretrained(LLAMA, dtype=torch.float32)


def save_with_tokenizer(model, folder):
    model.save_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{LLAMA}/tokenizer.json")
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("make", [bert, decoder])
def test_it_encodes_with_no_option_as_the_decoded_model_does(tmp_path, make, format):
    inner, source, out = (tmp_path / name for name in ["inner", "source", "out"])
    save_with_tokenizer(make(), inner)
    parts = [modules.Transformer(str(inner)), modules.Pooling(64), modules.Dense(64, 8)]
    SentenceTransformer(modules=parts).save(str(source), create_model_card=False)

    report = ms.quantize_checkpoint(source, out, format)
    assert report.loaded_by[0] == "sentence-transformers"
    assert "engine-left-out" not in report.warning_codes
    decoded = ms.dequantize_checkpoint(out, tmp_path / "plain")
    found, expected = (run_next_line(entry)["model"].encode(TEXTS) for entry in [report, decoded])
    # compressed-tensors decodes NVFP4 through bf16.
    assert abs(found - expected).max() <= (0.01 if format == "nvfp4" else 0)


def test_an_adapter_brings_its_own_pooling_heads_and_prompts(tmp_path):
    inner, base, adapter = (str(tmp_path / name) for name in ["inner", "base", "adapter"])
    save_with_tokenizer(bert(), inner)
    parts = [modules.Transformer(inner), modules.Pooling(64), modules.Normalize()]
    SentenceTransformer(modules=parts).save(base, create_model_card=False)
    parts = [modules.Transformer(base), modules.Pooling(64, "cls"), modules.Dense(64, 8)]
    tuned = SentenceTransformer(modules=parts, prompts={"ask": "a "}, default_prompt_name="ask")
    tuned.add_adapter(peft.LoraConfig(init_lora_weights=False))
    tuned.save(adapter, create_model_card=False)

    merged = run_next_line(ms.dequantize_checkpoint(adapter, tmp_path / "merged"))["model"]
    assert abs(merged.encode(TEXTS) - tuned.encode(TEXTS)).max() < 1e-5
    assert not (tmp_path / "merged" / "2_Normalize").exists()


def test_an_older_cross_encoder_is_known_by_its_config(tmp_path):
    settings = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    model = bert(transformers.BertForSequenceClassification, num_labels=1, **settings)
    save_with_tokenizer(model, tmp_path / "source")
    report = ms.quantize_checkpoint(tmp_path / "source", tmp_path / "out", "mxfp8")
    ms.dequantize_checkpoint(tmp_path / "out", tmp_path / "plain")
    expected = CrossEncoder(str(tmp_path / "plain")).predict([TEXTS])
    assert run_next_line(report)["model"].predict([TEXTS]) == expected
