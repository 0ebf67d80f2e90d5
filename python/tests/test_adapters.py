"""Adapters, against PEFT's own merge in float32."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import microscale as ms
from support import LLAMA, contents, dense_model, tokens

GPT_OSS = "fixtures/models/gpt_oss"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adapted(base, folder, **settings):
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def trained(base, folder, **settings):
    """PEFT's merge of the adapter that it saves."""
    return adapted(base, folder, **settings).merge_and_unload()


def assert_merges(tmp_path, base, kind=AutoModelForCausalLM, **settings):
    expected = trained(base, tmp_path / "adapter", **settings)
    ms.dequantize_checkpoint(tmp_path / "adapter", tmp_path / "merged", dtype="float32")
    found, problems = kind.from_pretrained(
        tmp_path / "merged", dtype=torch.float32, output_loading_info=True
    )
    assert not problems["missing_keys"]
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)
    inputs = tokens(1)
    torch.testing.assert_close(found(inputs).logits, expected(inputs).logits)
    return found


def saved_in_f32(model, folder, kind=AutoModelForCausalLM, **options):
    model.save_pretrained(folder)
    return kind.from_pretrained(folder, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "rank_pattern": {"k_proj": 2, "^model.*1.mlp.up_proj": 7}},
        {
            "target_modules": ["v_proj"],
            "alpha_pattern": {"0.self_attn.v_proj": 1},
            "use_rslora": True,
        },
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_an_adapter_of_a_tied_llama(tmp_path, settings):
    assert_merges(tmp_path, saved_in_f32(dense_model(LLAMA), tmp_path / "base"), **settings)


@pytest.mark.parametrize("tokens_added", [0, 12])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_an_update_of_a_tied_tensor_acts_as_in_training(tmp_path, settings, tokens_added):
    # PEFT's own merge adds each update to the shared weight, and so to both ends of the model.
    base = saved_in_f32(dense_model(LLAMA), tmp_path / "base")
    base.resize_token_embeddings(288 + tokens_added, mean_resizing=False)
    unmerged = adapted(base, tmp_path / "adapter", **settings)
    ms.dequantize_checkpoint(tmp_path / "adapter", tmp_path / "merged", dtype="float32")
    inputs = tokens(1)
    found = dense_model(tmp_path / "merged")(inputs).logits
    torch.testing.assert_close(found, unmerged(inputs).logits, rtol=0, atol=1e-4)


def test_a_pickled_base_has_its_tied_embedding_once(tmp_path):
    model = dense_model(LLAMA)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert ms.open(tmp_path).keys() == ms.open(LLAMA).keys()
    torch.save(
        model.state_dict() | {"lm_head.weight": torch.ones(288, 64)}, tmp_path / "pytorch_model.bin"
    )
    assert "lm_head.weight" in ms.open(tmp_path).keys()  # noqa: SIM118


def test_added_tokens_widen_the_vocabulary(tmp_path):
    base = saved_in_f32(dense_model(LLAMA), tmp_path / "base")
    base.resize_token_embeddings(300, mean_resizing=False)
    assert assert_merges(tmp_path, base, target_modules=["q_proj"]).config.vocab_size == 300


def test_transposed_layers_and_their_biases(tmp_path):
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2)
    # GPT-2 is published without the prefix that its class has.
    base = saved_in_f32(transformers.GPT2Model(config), tmp_path / "base")
    assert_merges(tmp_path, base, target_modules=["c_attn", "c_proj"], bias="all")


def test_a_new_head_makes_a_classifier(tmp_path):
    kind = AutoModelForSequenceClassification
    base = saved_in_f32(dense_model(LLAMA), tmp_path / "base", kind, num_labels=3)
    found = assert_merges(tmp_path, base, kind, task_type="SEQ_CLS")
    assert found.config.architectures == ["LlamaForSequenceClassification"]


def test_a_trained_copy_of_a_classifier_has_its_own_labels(tmp_path):
    kind = transformers.BertForSequenceClassification
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = kind(transformers.BertConfig(vocab_size=288, num_hidden_layers=1, **sizes))
    base = saved_in_f32(model, tmp_path / "base", kind, num_labels=7, ignore_mismatched_sizes=True)
    assert_merges(tmp_path, base, kind, modules_to_save=["classifier"])


@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral"])
def test_experts_that_are_stored_one_by_one(tmp_path, family):
    sizes = {"hidden_size": 64, "intermediate_size": 24, "moe_intermediate_size": 24}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=288, **sizes, **counts, **experts)
    base = saved_in_f32(AutoModelForCausalLM.from_config(config), tmp_path / "base")
    assert_merges(tmp_path, base, target_modules="all-linear")


def test_experts_of_a_base_that_is_quantized(tmp_path):
    packed, plain, adapter = (tmp_path / name for name in ["packed", "plain", "adapter"])
    ms.quantize_checkpoint(GPT_OSS, packed)
    ms.dequantize_checkpoint(packed, plain, dtype="float32")
    parameters = ["mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"]
    merged = trained(
        dense_model(plain), adapter, target_modules=["q_proj"], target_parameters=parameters
    )
    merged.save_pretrained(tmp_path / "merged")

    ours, theirs = tmp_path / "ours", tmp_path / "merged"
    ms.dequantize_checkpoint(packed, ours, adapter=adapter, dtype="float32")
    assert ms.compare(theirs, ours).error.max_error < 1e-6


@pytest.mark.parametrize(
    "options",
    [{}, {"layout": "mlx"}, {"calibrate": "fixtures/text.txt", "text_only": True, "windows": 1}],
)
def test_quantizing_gives_the_bytes_of_merging_first(tmp_path, options):
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    trained(dense_model(LLAMA), adapter, target_modules="all-linear").save_pretrained(merged)
    (merged / "tokenizer.json").write_bytes(contents(Path(LLAMA))["tokenizer.json"])
    for source in [adapter, merged]:
        ms.quantize_checkpoint(source, tmp_path / f"{source.name}-out", dtype="bfloat16", **options)
    ours, theirs = ms.open(tmp_path / "adapter-out"), ms.open(tmp_path / "merged-out")
    packed = [name for name in ours.keys() if "proj" in name]  # noqa: SIM118
    assert len(packed) == 14 and all(ours.tensor(name) == theirs.tensor(name) for name in packed)


@pytest.mark.parametrize(
    "config, words",
    [
        (peft.LoraConfig(use_dora=True), "DoRA"),
        (peft.LoraConfig(init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(trainable_token_indices=[1]), "trainable_token_indices"),
        (peft.IA3Config(), "IA3"),
    ],
)
def test_other_kinds_are_refused_by_name(tmp_path, config, words):
    peft.get_peft_model(dense_model(LLAMA), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(Exception, match=words):
        ms.quantize_checkpoint(tmp_path / "adapter", tmp_path / "out")
