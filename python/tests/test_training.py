"""Training through rounding or beside packed weights, and what is then saved."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn

import microscale as ms
from microscale.torch import PackedLinear, load, pack, prepare, save, tensors_of, unpack
from microscale.torch._packed import PackedWeight
from support import LLAMA, PACKED_LLAMA, dense_model, tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MIXTRAL = "fixtures/models/mixtral"


def used_weights(model):
    return {
        f"{prefix}.{name}": getattr(module, name).detach() + 0
        for prefix, module in model.named_modules()
        for name, _ in module.named_parameters(recurse=False)
    }


def assert_same_weights(expected, model):
    found = used_weights(model)
    assert all(torch.equal(found[name], weight) for name, weight in expected.items())


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_compiled_mixture_is_saved_with_the_weights_of_its_last_pass(tmp_path, format):
    model = prepare(dense_model(MIXTRAL), format).train()
    model.set_experts_implementation("batched_mm")
    before, optimizer = used_weights(model), torch.optim.Adam(model.parameters(), 0.01)
    compiled, ids = torch.compile(model, fullgraph=True, backend="aot_eager"), tokens(1, 12)
    for _ in range(3):
        optimizer.step()
        optimizer.zero_grad()
        output = compiled(ids, labels=ids, use_cache=False)
        output.loss.backward()
    used = used_weights(model)
    assert not any(torch.equal(before[name], weight) for name, weight in used.items())

    save(compiled, tmp_path / "out")
    saved = load(tmp_path / "out", dtype=torch.float32)
    assert_same_weights(used, saved)
    torch.testing.assert_close(saved(ids).logits, output.logits)
    assert [entry.name for entry in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "granitemoe", "phi3"])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp6", "nvfp4"])
def test_preparing_rounds_what_a_checkpoint_would(tmp_path, family, format):
    source, options = f"fixtures/models/{family}", {"keep": "*.o_proj"}
    ms.quantize_checkpoint(source, tmp_path / "out", format, layout="compressed-tensors", **options)
    used = used_weights(prepare(dense_model(source), format, **options))
    assert_same_weights(used, load(tmp_path / "out", dtype=torch.float32))


@pytest.mark.parametrize(("out", "layout"), [("a.gguf", None), ("a", "mlx"), ("a", "quark")])
def test_prepared_and_packed_models_are_saved_in_any_layout(tmp_path, out, layout):
    for model in [prepare(dense_model(LLAMA)), load(PACKED_LLAMA, dtype=torch.float32)]:
        model.model.norm.weight.data += 1
        tokenizer = transformers.AutoTokenizer.from_pretrained(LLAMA)
        save(model, tmp_path / out, layout=layout, force=True, tokenizer=tokenizer)
        assert_same_weights(used_weights(model), load(tmp_path / out, dtype=torch.float32))


@pytest.mark.parametrize("source", [LLAMA, MIXTRAL])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "nvfp4"])
def test_rounded_inputs_are_declared_and_loaded(tmp_path, source, format):
    model, ids = prepare(dense_model(source), format, activations=format), tokens()
    logits = model.train()(ids).logits
    save(model, tmp_path / "out")
    errors = (load(tmp_path / "out", dtype=torch.float32)(ids).logits - logits).abs()
    torch.testing.assert_close(pack(model)(ids).logits.median(), logits.median())
    unrounded = prepare(dense_model(source), format)(ids).logits
    assert errors.median() < 1e-3 * (unrounded - logits).abs().median()


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_a_loaded_model_loses_what_eval_says(tmp_path, format):
    ms.quantize_checkpoint(LLAMA, tmp_path / "out", format, dynamic_activations=True)
    with open("fixtures/text.txt", encoding="utf-8") as text:
        ids = transformers.AutoTokenizer.from_pretrained(LLAMA)(text.read(), return_tensors="pt")
    models = dense_model(LLAMA), load(tmp_path / "out", dtype=torch.float32)
    exact, found = (each(ids.input_ids[:, :512]).logits[0, :-1].log_softmax(-1) for each in models)
    kl = ms.evaluate(LLAMA, tmp_path / "out", text="fixtures/text.txt", windows=1).kl
    assert (exact.exp() * (exact - found)).sum(-1).mean().item() == pytest.approx(kl, rel=0.02)
    assert models[1].name_or_path == models[1].config.name_or_path == str(tmp_path / "out")


def test_a_prepared_model_is_copied_packed_and_released():
    model, ids = dense_model(MIXTRAL), tokens()
    plain, state = model(ids).logits, copy.deepcopy(model.state_dict())
    rounded = prepare(model, "nvfp4")(ids).logits
    torch.testing.assert_close(model.state_dict(), state)
    for twin in [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]:
        torch.testing.assert_close(twin(ids).logits, rounded)
        torch.testing.assert_close(unpack(pack(twin))(ids).logits, rounded)
        assert not tensors_of(twin) and all(each.requires_grad for each in twin.parameters())
    assert torch.equal(unpack(model)(ids).logits, plain)


def test_gpt_oss_trains_only_what_its_layout_holds(tmp_path):
    model = prepare(dense_model("fixtures/models/gpt_oss"))
    assert save(model, tmp_path / "out").layout == "gpt-oss"
    assert_same_weights(used_weights(model), load(tmp_path / "out", dtype=torch.float32))


def test_what_cannot_be_exported_is_refused(tmp_path):
    with pytest.raises(ValueError, match="mxfp8-e4m3 inputs for mxfp4 weights"):
        save(prepare(dense_model(LLAMA), activations="mxfp8"), tmp_path / "out")
    with pytest.raises(ValueError, match="cannot be reached"):
        prepare(nn.TransformerEncoderLayer(64, 2, 96), activations="mxfp4")


@pytest.mark.parametrize(
    ("source", "targets"),
    [
        (LLAMA, {"target_modules": "all-linear"}),
        (
            MIXTRAL,
            {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]},
        ),
    ],
)
@pytest.mark.parametrize("is_safe", [False, True])
def test_qlora_trains_and_merges_into_dense_layers(tmp_path, source, targets, is_safe):
    model = peft.get_peft_model(pack(dense_model(source), "nvfp4"), peft.LoraConfig(r=4, **targets))
    ids, optimizer = tokens(), torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for _ in range(4):
        optimizer.step()
        optimizer.zero_grad()
        output = model(ids, labels=ids)
        output.loss.backward()
        losses.append(output.loss.item())
    assert losses[-1] < losses[0] - 0.05

    merged = model.merge_and_unload(safe_merge=is_safe)
    torch.testing.assert_close(merged(ids).logits, output.logits, atol=1e-4, rtol=1e-4)
    layer = merged.model.layers[0]
    assert type(layer.self_attn.q_proj) is nn.Linear
    assert not any(isinstance(each, PackedWeight) for each in layer.mlp.parameters())
    if tensors_of(merged):
        save(merged, tmp_path / "out")
        assert_same_weights(used_weights(merged), load(tmp_path / "out", dtype=torch.float32))


@pytest.mark.parametrize("make", [lambda: load(PACKED_LLAMA), lambda: prepare(dense_model(LLAMA))])
def test_a_merge_reaches_the_weights_in_their_own_dtype(make):
    model, options = make(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    before = model(ids := tokens()).logits
    after = peft.get_peft_model(model, options).merge_and_unload()(ids).logits
    assert after.dtype == before.dtype and (after - before).abs().max() > 0.1


def test_packed_layers_move_to_another_device_and_stay_packed():
    layer = pack(nn.Linear(64, 8), "nvfp4").to("meta")
    assert isinstance(layer, PackedLinear) and layer.weight.matrices[0].rows.elements.is_meta
    assert layer(torch.empty(3, 64, device="meta")).shape == (3, 8)
