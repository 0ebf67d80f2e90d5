"""Calibrating models that the library's own forward pass knows nothing of."""

import copy
import pickle
import threading

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import microscale as ms
from microscale.torch import calibrate, load, pack
from support import dense_model, tokens

SMALL = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 96,
}


def signals(count=200, width=64):
    """Few sources in many channels, as in real activations."""
    mixing = torch.randn(6, width, generator=torch.Generator().manual_seed(0))
    return torch.randn(count, 6) @ mixing


def gain(model, tensors, run):
    """How many times smaller the error is than rounding's."""
    with torch.no_grad():
        expected = run(model.eval())
        rounded = run(pack(copy.deepcopy(model)))
        calibrated = run(pack(copy.deepcopy(model), tensors=tensors))
    return float((rounded - expected).square().sum() / (calibrated - expected).square().sum())


class Tangle(nn.Module):
    """No list of blocks: layers run out of order, twice, in some batches only, or never."""

    def __init__(self):
        super().__init__()
        self.last, self.shared, self.optional, self.unused = (nn.Linear(64, 64) for _ in range(4))
        self.attention = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True)
        self.norm = nn.BatchNorm1d(64)

    def forward(self, x, detour=False):
        x = self.norm(x.mul_(0.5))
        x = x + self.shared(self.shared(x).tanh())
        if detour:
            x = x + self.optional(x)
        return self.last(self.attention(x[None])[0] + x)


def test_any_architecture_is_calibrated_and_the_model_is_left_as_it_was():
    model = Tangle()
    model.norm.eval()
    before = copy.deepcopy(model.state_dict())
    parameters, modes = list(model.parameters()), [entry.training for entry in model.modules()]
    batches = [signals(), {"x": signals(), "detour": True}, (signals(),)]
    first, threads = batches[0].clone(), threading.active_count()
    with pytest.warns(UserWarning, match="1 of the weights .* 'unused.weight'"):
        tensors = calibrate(model, iter(batches))

    assert all(
        a is b and a.requires_grad for a, b in zip(model.parameters(), parameters, strict=True)
    )
    assert [entry.training for entry in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(batches[0], first) and threading.active_count() == threads
    assert "attention.self_attn.out_proj.weight" in tensors
    x = signals()
    assert gain(model, tensors, lambda entry: entry(x.clone(), detour=True)) > 3


def test_a_later_layer_makes_up_for_an_earlier_one():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), signals(2000)
    tensors = calibrate(model, [x], set={"1": "mxint8"})
    first_alone = {"0.weight": tensors["0.weight"]}
    assert gain(model, tensors, lambda entry: entry(x)) > 1.5 * gain(
        model, first_alone, lambda entry: entry(x)
    )


def test_a_layer_makes_up_for_the_stream_that_it_is_added_to():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.stream, self.branch = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            return self.stream(x).tanh() + nn.functional.dropout(
                self.branch(x), training=self.training
            )

    # The branch's own inputs are exact, so only the sum can tell it of the stream's error.
    model, x = Residual(), torch.randn(4, 500, 64) / 10
    tensors = calibrate(model, [x], set={"branch": "mxint8"})
    assert gain(model, tensors, lambda entry: entry(x)) > 20


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x[torch.randperm(len(x))],
        lambda x: x + torch.randn_like(x) / 2,
        lambda x: x[x[:, 0].topk(300).indices],
        torch.inference_mode()(lambda x: x * 2),
    ],
)
def test_chance_and_sorting_between_layers_do_no_harm(between):
    class Between(nn.Sequential):
        def forward(self, x):
            return self[1](between(self[0](x)))

    model, x = Between(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(600, 64)
    state = torch.get_rng_state()
    fitted = calibrate(model, [x])["1.weight"].dequantize(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)
    assert (fitted - model[1].weight).norm() < 0.2 * model[1].weight.norm()


def test_an_input_that_is_changed_in_place_is_read_before_that():
    class Skip(nn.Module):
        def __init__(self, is_in_place):
            super().__init__()
            self.skip, self.main, self.relu = (
                nn.Linear(64, 64),
                nn.Linear(64, 64),
                nn.ReLU(is_in_place),
            )

        def forward(self, x):
            skipped = self.skip(x)
            return self.main(self.relu(x)) + skipped

    changing, copying, x = Skip(True), Skip(False), signals()
    copying.load_state_dict(changing.state_dict())
    assert calibrate(changing, [x]) == calibrate(copying, [x])


def test_padding_does_not_count():
    class Masked(nn.Linear):
        def forward(self, x, attention_mask=None):
            return super().forward(x)

    model, x = Masked(64, 8), signals(50)[None]
    padded = {
        "x": torch.cat([x, 100 * torch.randn(1, 9, 64)], 1),
        "attention_mask": (torch.arange(59) < 50)[None],
    }
    additive = {"x": x, "attention_mask": torch.zeros(1, 1, 1, 50)}
    assert calibrate(model, [padded]) == calibrate(model, [x]) == calibrate(model, [additive])


def test_nor_does_it_where_the_features_are_one_argument():
    class OfFeatures(nn.Linear):
        def forward(self, features):
            return super().forward(features["x"])

    model, x = OfFeatures(64, 8), signals(50)[None]
    padded = {
        "x": torch.cat([x, 100 * torch.randn(1, 9, 64)], 1),
        "attention_mask": (torch.arange(59) < 50)[None],
    }
    assert calibrate(model, [(padded,)]) == calibrate(model, [({"x": x},)])


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss", "qwen2_moe"])
def test_fused_experts_are_calibrated_and_reach_the_checkpoint(tmp_path, family):
    source, format = f"fixtures/models/{family}", "nvfp4" if family == "mixtral" else "mxfp4"
    model, batches = dense_model(source), [{"input_ids": tokens(8)} for _ in range(3)]
    implementation = model.get_experts_implementation()
    tensors = calibrate(model, batches, format, keep="*.self_attn.*")
    assert model.get_experts_implementation() == implementation
    assert sum(entry.ndim == 3 for entry in tensors.values()) == 2 * model.config.num_hidden_layers
    ids = batches[0]["input_ids"]
    assert gain(model, tensors, lambda entry: entry(ids).logits) > 1.3

    report = ms.quantize_checkpoint(source, tmp_path / "out", tensors=tensors, keep="*.self_attn.*")
    assert "not-calibrated" not in report.warning_codes
    written = load(tmp_path / "out", dtype=torch.float32)(ids).logits
    torch.testing.assert_close(
        written, pack(model, tensors=tensors)(ids).logits, atol=1e-4, rtol=1e-4
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_that_transformers_renames_is_written_from_its_base(tmp_path):
    config = transformers.ViTConfig(image_size=16, patch_size=4, **SMALL)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "source")
    model, images = (
        dense_model(tmp_path / "source", transformers.ViTForImageClassification),
        torch.randn(9, 3, 16, 16),
    )
    tensors = calibrate(model.vit, [{"pixel_values": images}], "nvfp4")
    assert not {f"vit.{name}" for name in tensors} <= set(ms.open(tmp_path / "source"))

    report = ms.quantize_checkpoint(
        tmp_path / "source", tmp_path / "out", tensors=tensors, layout="native"
    )
    assert report.warning_codes == []
    assert ms.check(tmp_path / "out").warnings == []
    pack(model.vit, tensors=tensors)
    torch.testing.assert_close(load(tmp_path / "out")(images).logits, model(images).logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_model_of_any_type_gives_the_same_bytes_twice(dtype):
    model, batches = (
        nn.Sequential(nn.Linear(70, 40), nn.GELU(), nn.Linear(40, 9)).to(dtype),
        [signals(width=70).to(dtype)],
    )
    with torch.inference_mode():
        assert calibrate(model, batches) == calibrate(model, batches)


def test_a_failure_is_raised_and_leaves_the_model_as_it_was():
    model, threads = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)), threading.active_count()

    def interrupt(progress):
        if progress.done:
            raise KeyboardInterrupt

    for batches, options, kind, words in [
        ([signals(), {"typo": 1}], {}, TypeError, "typo"),
        ([signals(), signals() / 0], {}, ValueError, "'0.weight'.* NaN or infinite"),
        ([signals()], {"progress": interrupt}, KeyboardInterrupt, None),
        ([signals()], {"keep": "typo"}, ValueError, "matches no tensor"),
        ([], {}, ValueError, "1 to 1024 batches"),
        (iter(signals, None), {}, ValueError, "1 to 1024 batches"),
        ({"input": signals()}, {}, TypeError, "a list of one"),
    ]:
        with pytest.raises(kind, match=words):
            calibrate(model, batches, **options)
        assert all(type(entry) is nn.Parameter for entry in model.parameters()) and model.training
        assert threading.active_count() == threads


def test_input_scales_reach_the_checkpoint_through_a_pickle(tmp_path):
    source, batches = "fixtures/models/mixtral", [{"input_ids": tokens(8)}]
    model, seen = dense_model(source), []
    model.model.layers[0].self_attn.q_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    tensors = calibrate(model, batches, "nvfp4", dynamic_activations=True)
    tensors = pickle.loads(pickle.dumps(tensors))
    ms.quantize_checkpoint(source, tmp_path / "out", tensors=tensors, dynamic_activations=True)
    stored = load_file(tmp_path / "out/model.safetensors")
    scales = {name: value for name, value in stored.items() if name.endswith("input_global_scale")}
    assert len(scales) == sum(name.endswith("weight_packed") for name in stored)
    found = scales["model.layers.0.self_attn.k_proj.input_global_scale"]
    assert float(found) == pytest.approx(2688 / float(seen[0].abs().max()))

    plain = calibrate(model, batches, "nvfp4")
    with pytest.raises(ValueError, match="need calibrated scales"):
        ms.quantize_checkpoint(source, tmp_path / "b", tensors=plain, dynamic_activations=True)


def test_a_size_is_spent_where_the_outputs_depend_on_it():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.faint, self.loud, self.fixed = (nn.Linear(64, 64, bias=False) for _ in range(3))

        def forward(self, x):
            return self.faint(x) / 1000 + self.loud(x) + self.fixed(x)

    model, batches, options = Two(), [torch.randn(300, 64)], {"set": {"fixed": "mxfp4"}}
    size = 2 * 2176 + 4224
    for limit in [{"target_size": size}, {"bits": 5.6}]:
        tensors = calibrate(model, batches, **limit, **options)
        assert [tensor.format for tensor in tensors.values()] == ["mxfp4", "mxfp8-e4m3", "mxfp4"]
        assert sum(tensor.nbytes for tensor in tensors.values()) == size
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(ValueError, match="smallest possible takes 6528"):
        calibrate(model, batches, target_size="6kB")


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_an_offloaded_model_gives_the_same_tensors_and_stays_offloaded(tmp_path, family):
    source, batches = f"fixtures/models/{family}", [{"input_ids": tokens(4)} for _ in range(2)]
    model = dense_model(source)
    expected, logits = calibrate(model, batches, bits=19), model(**batches[0]).logits
    accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    assert calibrate(model, batches, bits=19) == expected
    assert all(parameter.is_meta for parameter in model.model.layers.parameters())
    torch.testing.assert_close(model(**batches[0]).logits, logits)
