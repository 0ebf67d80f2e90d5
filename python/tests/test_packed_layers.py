"""Models with packed weights, against the same models with decoded ones."""

import copy
import pickle
import shutil

import pytest
import torch
import transformers
from torch import nn

import microscale as ms
from microscale.torch import PackedLinear, load, pack, tensors_of
from microscale.torch._packed import PackedMatrix, PackedWeight
from support import LLAMA, PACKED_LLAMA, dense_model, tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def decoded(packed):
    dense = copy.deepcopy(packed)
    for module in dense.modules():
        for name, entry in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(entry + 0))
    return dense


def forbid_decoding(monkeypatch):
    monkeypatch.setattr(PackedMatrix, "_dense_rows", lambda *_: pytest.fail("a weight was decoded"))


@pytest.mark.parametrize(
    ("family", "out", "options"),
    [
        ("llama", "out", {"format": "nvfp4"}),
        (
            "llama",
            "out.gguf",
            {"format": "mxfp4", "set": {"*embed_tokens": "mxint8", "*.v_proj": "mxfp4"}},
        ),
        ("gemma2", "out", {"layout": "mlx", "set": {"*embed_tokens": "mxfp8"}}),
        ("mixtral", "out", {"format": "nvfp4"}),
        ("qwen2_moe", "out", {"layout": "mlx"}),
        ("granitemoe", "out.gguf", {"format": "mxfp4"}),
        ("granitemoe", "out.gguf", {"format": "mxfp4", "set": {"*.o_proj": "q8_0"}}),
        ("gpt_oss", "out", {}),
    ],
)
def test_any_layout_loads_packed_with_the_logits_of_its_decoded_form(
    tmp_path, monkeypatch, family, out, options
):
    source = shutil.copytree(f"fixtures/models/{family}", tmp_path / "source")
    shutil.copy(f"{LLAMA}/tokenizer.json", source)
    ms.quantize_checkpoint(source, tmp_path / out, **options)
    ms.dequantize_checkpoint(tmp_path / out, tmp_path / "dense", dtype="f32", to_transformers=True)
    expected = dense_model(tmp_path / "dense")(ids := tokens()).logits

    forbid_decoding(monkeypatch)
    model = load(tmp_path / out, dtype=torch.float32)
    assert any(isinstance(entry, PackedWeight) for entry in model.parameters())
    for mode in [torch.enable_grad, torch.no_grad, torch.inference_mode]:
        with mode():
            torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)


def test_loading_takes_the_usual_arguments_of_transformers():
    options = {"dtype": "auto", "output_hidden_states": True, "attn_implementation": "eager"}
    model = load(PACKED_LLAMA, model_class=transformers.AutoModel, **options)
    assert (type(model), model.dtype) == (transformers.LlamaModel, torch.bfloat16)
    assert len(model(tokens()).hidden_states) == model.config.num_hidden_layers + 1


def test_packing_rounds_what_a_checkpoint_would(tmp_path):
    source, options = "fixtures/models/mixtral", {"keep": "*.o_proj", "set": {"*.k_proj": "nvfp4"}}
    ms.quantize_checkpoint(source, tmp_path / "out", layout="compressed-tensors", **options)
    model = pack(dense_model(source), **options)
    attention = model.model.layers[0].self_attn
    assert [type(attention.q_proj), type(attention.o_proj)] == [PackedLinear, nn.Linear]
    expected = load(tmp_path / "out", dtype=torch.float32)(ids := tokens()).logits
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)


def test_layers_that_reach_for_their_weights_work_too():
    gpt2 = transformers.GPT2Model(
        transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=60)
    )
    encoder = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True)
    for model, x in [(gpt2, tokens()), (encoder, torch.randn(2, 5, 64))]:
        pack(model.eval(), "mxfp6")
        with torch.no_grad():
            torch.testing.assert_close(model(x)[0], decoded(model)(x)[0])
    assert gpt2.h[0].attn.c_attn.weight.tensors()[0].axis == 0


def test_a_packed_layer_trains_what_is_before_it_and_never_changes():
    model = pack(nn.Sequential(nn.LayerNorm(40), nn.Linear(40, 7)))
    dense, x = decoded(model), torch.randn(3, 40)
    for entry in [model, dense]:
        entry(x).square().sum().backward()
    torch.testing.assert_close(model[0].weight.grad, dense[0].weight.grad)
    torch.testing.assert_close(model[1].bias.grad, dense[1].bias.grad)

    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
    assert model.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert model[1].packed.format == "mxfp4"
    weight, zeros = model[1].weight, torch.zeros(7, 40).bfloat16()
    for change in [
        lambda: weight.mul_(2),
        lambda: weight.copy_(zeros),
        lambda: weight.data.zero_(),
        lambda: weight.__setitem__(0, 1.0),
        lambda: torch._foreach_mul_([weight], 2.0),
        lambda: torch.add(zeros, 1, out=weight),
    ]:
        with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be changed"):
            change()


def test_a_packed_model_is_shared_restored_and_written(tmp_path):
    source, ids = "fixtures/models/mixtral", tokens()
    model = pack(dense_model(source), "nvfp4").share_memory()
    other = pack(dense_model(source), "mxfp4")
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(ids).logits, model(ids).logits)

    with pytest.raises(RuntimeError, match="torch.save"):
        model.save_pretrained(tmp_path / "refused")
    ms.quantize_checkpoint(source, tmp_path / "out", tensors=tensors_of(model), layout="native")
    assert tensors_of(load(tmp_path / "out")) == tensors_of(model)


def test_an_embedding_is_packed_only_on_request():
    model = nn.ModuleDict(
        {
            "embed_tokens": nn.Embedding(9, 32),
            "table": nn.Embedding(9, 32),
            "layer": nn.Linear(32, 4),
        }
    )
    assert list(tensors_of(pack(copy.deepcopy(model)))) == ["layer.weight"]
    pack(model, set={"embed_tokens": "mxfp8"})
    expected = tensors_of(model)["embed_tokens.weight"].dequantize(torch.float32)[[8, 0]]
    assert torch.equal(model.embed_tokens(torch.tensor([8, 0])), expected)


def test_what_cannot_be_packed_is_refused_and_changes_nothing():
    model, tensor = nn.Sequential(nn.Linear(32, 4)), ms.quantize(torch.ones(4, 32))
    for tensors, words in [
        ({"0.weight": tensor, "1.weight": tensor}, "no parameter '1.weight'"),
        ({"0.weight": tensor.T}, "has shape"),
    ]:
        with pytest.raises(ValueError, match=words):
            pack(model, tensors=tensors)
    with pytest.raises(ValueError, match="as they are"):
        pack(model, "nvfp4", tensors={"0.weight": tensor})
    with pytest.raises(ValueError, match="no linear layers"):
        pack(model, keep="*")
    assert type(model[0]) is nn.Linear and type(model[0].weight) is nn.Parameter
