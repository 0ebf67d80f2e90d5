"""Calibrating and evaluating in transformers, through the command's own entry points."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import microscale as ms
from microscale.torch import _lockstep, _runner, _solver
from support import LLAMA, contents, dense_model, run_command
from sweep import families, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TRAINED = "fixtures/trained/model"
TEXT, HELD_OUT = "fixtures/trained/calibration.txt", "fixtures/trained/held-out.txt"
QUICK = {"calibrate": TEXT, "text_only": True, "windows": 2}
FAMILIES = [
    "qwen3_5_text", "qwen3_5_moe", "qwen3_next", "deepseek_v3", "deepseek_v3 in FP8", "glm4_moe",
    "gemma4", "nemotron_h", "granitemoehybrid", "lfm2",
]  # fmt: skip


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def make(name, dtype=torch.bfloat16, **options):
        subject, folder = families.named(name.split()[0]), tmp_path_factory.mktemp("model")
        model = tiny.build(subject.model_type, subject.options | options)
        model.to(dtype).save_pretrained(folder)
        shutil.copy(f"{LLAMA}/tokenizer.json", folder)
        return to_fp8(folder) if name.endswith("FP8") else folder

    return make


def edit(folder, change=lambda tensors: None, **settings):
    tensors, config = load_file(folder / "model.safetensors"), folder / "config.json"
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


def to_fp8(folder):
    def change(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            scale = tensors[name].float().abs().max() / 448
            tensors[f"{name}_scale_inv"] = scale.repeat([-(-n // 128) for n in tensors[name].shape])
            tensors[name] = (tensors[name] / scale).clamp(-448, 448).to(torch.float8_e4m3fn)

    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    return edit(folder, change, quantization_config=config)


def copy_of(source, tmp_path):
    return Path(shutil.copytree(source, tmp_path / "source"))


def losses(source, outs, windows=1, **options):
    scores = ms.evaluate(source, list(outs), text=HELD_OUT, windows=windows, **options)
    return [score.kl for score in scores.candidates]


def loss_in_transformers(source, out):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{LLAMA}/tokenizer.json")
    ids = torch.tensor([tokenizer.encode(Path(HELD_OUT).read_text(), add_special_tokens=False)])
    logits = []
    for folder in [source, out]:
        ms.dequantize_checkpoint(folder, out.with_name("plain"), dtype="f32", force=True)
        kind = tiny.auto_class(ms.open(folder).config()["model_type"])
        with torch.no_grad():
            logits.append(dense_model(out.with_name("plain"), kind)(ids[:, :512]).logits[0, :-1])
    p, q = (each.log_softmax(-1) for each in logits)
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize("family", FAMILIES)
def test_families_that_only_transformers_runs_lose_less_than_by_rounding(
    model_of, tmp_path, family
):
    source, names = model_of(family), ["rounded", "fitted", "guessed", "measured", "w4a4"]
    rounded, fitted, guessed, measured, w4a4 = outs = [tmp_path / name for name in names]
    bits = ms.quantize_checkpoint(source, rounded, "mxfp4").bits_per_weight + 0.6
    report = ms.quantize_checkpoint(source, fitted, "mxfp4", **QUICK)
    assert "not-calibrated" not in report.warning_codes
    ms.quantize_checkpoint(source, guessed, bits=bits)
    assert ms.quantize_checkpoint(source, measured, bits=bits, **QUICK).bits_per_weight <= bits
    ms.quantize_checkpoint(source, w4a4, "nvfp4", dynamic_activations=True, **QUICK)

    kl = dict(zip(names, losses(source, outs), strict=True))
    options = {"formats": "nvfp4", "dynamic_activations": True, "text": HELD_OUT, "windows": 1}
    assert kl["fitted"] < 0.9 * kl["rounded"] and kl["measured"] < 0.9 * kl["guessed"], kl
    assert kl["w4a4"] < ms.evaluate(source, **options).formats[0].kl
    assert kl["fitted"] == pytest.approx(loss_in_transformers(source, fitted), rel=2e-3)


def test_it_loses_as_little_as_the_builtin_runner(tmp_path, monkeypatch):
    # The model is too narrow for two tiles of the usual length.
    monkeypatch.setattr(_solver, "TILE_LEN", 32)
    ratios = []
    for suffix, options in [
        ("", {"format": "mxfp4", "text_only": False}),
        ("", {"format": "nvfp4", "dynamic_activations": True}),
        ("", {"format": "nvfp4", "effort": "low"}),
        ("", {"format": "mxfp4", "effort": "high"}),
        (".gguf", {"bits": 5}),
    ]:
        outs = [tmp_path / f"{name}{suffix}" for name in ["own", "transformers"]]
        options = QUICK | {"windows": 8, "force": True} | options
        for out, device in zip(outs, [None, "cpu"], strict=True):
            ms.quantize_checkpoint(TRAINED, out, device=device, **options)
        own, found = losses(TRAINED, outs, windows=20, device="cpu")
        ratios.append(found / own)
    # Other codes of equal merit move each by about 4%.
    assert max(ratios) < 1.2 and sum(ratios) / len(ratios) < 1.08, ratios


def test_both_runners_smooth_rounded_inputs_by_their_gradients(tmp_path):
    def log_norms(**options):
        options = QUICK | {"windows": 8, "dynamic_activations": True, "force": True} | options
        ms.quantize_checkpoint(TRAINED, tmp_path / "out", "nvfp4", **options)
        tensors = sorted(load_file(tmp_path / "out/model.safetensors").items())
        return torch.cat([values for name, values in tensors if "layernorm" in name]).abs().log()

    # Low effort has no gradients, and goes by the weights.
    own, found, by_weights = log_norms(), log_norms(device="cpu"), log_norms(effort="low")
    assert (found - own).std() < (found - by_weights).std() / 2


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "gemma2"])
def test_both_runners_sample_the_same_text_and_give_the_same_scores(tmp_path, family):
    source = copy_of(f"fixtures/models/{family}", tmp_path)
    shutil.copy(f"{LLAMA}/tokenizer.json", source)
    ms.quantize_checkpoint(source, tmp_path / "out", layout="native")
    own, found = (ms.evaluate(source, tmp_path / "out", windows=1, device=d) for d in [None, "cpu"])
    assert (found.ppl_original, found.kl) == pytest.approx((own.ppl_original, own.kl), rel=1e-3)


def test_both_runners_give_the_same_answers_and_end_them_alike(tmp_path):
    source, out = copy_of(TRAINED, tmp_path), tmp_path / "out"
    (source / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [*range(0, 999, 30)]})
    )
    ms.quantize_checkpoint(source, out, "mxfp4", kv_cache="fp8", **QUICK)
    options = {"answers": True, "windows": 6, "window_len": 100}
    own, found = (ms.evaluate(source, out, device=d, **options) for d in [None, "cpu"])
    assert (found.predictions, found.answers) == (own.predictions, own.answers)
    assert own.answers.unended_original < 6 and found.kl == pytest.approx(own.kl, rel=0.1)


def test_both_runners_round_the_inputs_of_experts(tmp_path):
    source = copy_of("fixtures/models/mixtral", tmp_path)
    shutil.copy(f"{LLAMA}/tokenizer.json", source)
    ms.quantize_checkpoint(source, tmp_path / "out", keep="*.self_attn.*", dynamic_activations=True)
    own, found = (losses(source, [tmp_path / "out"], device=device) for device in [None, "cpu"])
    assert found == pytest.approx(own, rel=0.02)


@pytest.mark.parametrize(
    ("family", "options", "norms", "projections"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, 8, 8),
        # Its values are clipped, which no scale passes.
        ("olmo", {"clip_qkv": 1e6}, 0, 4),
        ("gpt_oss", {}, 8, 4),
        ("gpt2", {}, 8, 4),
        ("phi3", {}, 8, 8),
        ("qwen3_5_moe_text", {}, 11, 9),
        ("deepseek_v3", {}, 16, 11),
        ("gemma4_text", {"num_kv_shared_layers": 2}, 16, 8),
    ],
)
def test_folded_scales_leave_the_model_as_it_was(
    model_of, tmp_path, monkeypatch, family, options, norms, projections
):
    survey, seen = _runner.Runner._survey, []
    source = model_of(family, torch.float32, **options)

    def logits(runner):
        return runner._model(torch.tensor([tiny.TOKENS])).logits

    def before_smoothing(runner, *arguments):
        seen.extend([runner, logits(runner)])
        return survey(runner, *arguments)

    def smoothed(*arguments, original=_runner.Layers):
        runner = seen[0]
        scaled = [p for p in runner._subject.projections if p.output_scales is not None]
        changed = [f for f in runner._wiring.folds() if isinstance(f.source, torch.Tensor)]
        seen.extend([logits(runner), len(changed), len({p.name for p in scaled})])
        return original(*arguments)

    monkeypatch.setattr(_runner.Runner, "_survey", before_smoothing)
    monkeypatch.setattr(_runner, "Layers", smoothed)
    options = {"effort": "low", "layout": "native", "device": "cpu", **QUICK}
    ms.quantize_checkpoint(source, tmp_path / "out", "mxint8", **options)
    _, before, after, *counts = seen
    assert counts == [norms, projections] and not torch.equal(before, after)
    torch.testing.assert_close(after, before, rtol=0, atol=2e-4)


def interrupt_halfway(progress):
    if progress.stage == "calibrating" and progress.done > 0.6 * progress.total:
        raise KeyboardInterrupt


@pytest.mark.parametrize("options", [{"effort": "low"}, {"bits": 6.5}])
def test_a_resumed_run_skips_finished_work_and_gives_the_same_bytes(
    model_of, tmp_path, monkeypatch, options
):
    # Its last layers read the keys and values of earlier ones.
    source, options = model_of("gemma4_text", num_kv_shared_layers=2), QUICK | options
    totals = []

    def note(progress):
        totals.extend([progress.total] * (progress.stage == "calibrating"))

    ms.quantize_checkpoint(source, tmp_path / "whole/out", progress=note, **options)
    out = tmp_path / "resumed/out"
    with pytest.raises(KeyboardInterrupt):
        ms.quantize_checkpoint(source, out, progress=interrupt_halfway, **options)
    assert not any(out.parent.glob(".*"))
    with pytest.raises(KeyboardInterrupt):
        ms.quantize_checkpoint(source, out, resume=True, progress=interrupt_halfway, **options)
    # The mix is kept.
    monkeypatch.delattr(_runner.Runner, "sensitivities")
    ms.quantize_checkpoint(source, out, resume=True, progress=note, **options)
    assert totals[-1] < 0.6 * totals[0]
    assert contents(out.parent) == contents(tmp_path / "whole")


def test_activations_that_do_not_fit_give_the_same_bytes(model_of, tmp_path, monkeypatch):
    source, options = model_of("deepseek_v3"), QUICK | {"windows": 4}
    ms.quantize_checkpoint(source, tmp_path / "a/out", **options)
    evicted, release = [], _lockstep.Pager.release

    def counting(pager, activations):
        release(pager, activations)
        evicted.append(pager.is_paging)

    monkeypatch.setattr(_lockstep, "free_bytes", lambda device: 0)
    monkeypatch.setattr(_lockstep.Pager, "release", counting)
    ms.quantize_checkpoint(source, tmp_path / "b/out", **options)
    assert all(evicted) and contents(tmp_path / "a") == contents(tmp_path / "b")


def test_running_out_of_memory_names_the_layer_and_keeps_the_work(model_of, tmp_path, monkeypatch):
    source, out, fit = model_of("lfm2"), tmp_path / "b/out", _lockstep.Fitter.fit
    ms.quantize_checkpoint(source, tmp_path / "a/out", **QUICK)

    def failing(fitter, projection, *arguments, **keywords):
        if projection.layer == "model.layers.2":
            raise torch.OutOfMemoryError
        return fit(fitter, projection, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(_lockstep.Fitter, "fit", failing)
        with pytest.raises(OSError, match=r"layers\.2.* out of memory on cpu.* work is kept"):
            ms.quantize_checkpoint(source, out, **QUICK)
    ms.quantize_checkpoint(source, out, resume=True, **QUICK)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


NORM, UP = "model.layers.1.ffn_norm.weight", "model.layers.2.feed_forward.w3.weight"


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (lambda tensors: tensors[NORM].fill_(3e38), {}, "in `model.layers.1`.* NaN or infinite"),
        (lambda tensors: tensors[UP][5].fill_(torch.nan), {}, f"`{UP}`: has NaN at .5, 0."),
        (lambda tensors: tensors.pop(UP), {}, f"source: `{UP}`: the checkpoint lacks it"),
        (
            lambda tensors: tensors.update({UP: tensors[UP][1:]}),
            {},
            f"`{UP}`.* has shape .191, 128.",
        ),
        (len, {"rope_parameters": {"rope_type": "new"}}, "cannot build Lfm2RotaryEmbedding"),
        (len, {"model_type": "newer"}, "has no `newer`; upgrade it"),
    ],
)
def test_a_model_that_cannot_be_run_is_refused_by_name(model_of, tmp_path, change, settings, words):
    source = edit(copy_of(model_of("lfm2"), tmp_path), change, **settings)
    with pytest.raises(ValueError, match=words):
        ms.quantize_checkpoint(source, tmp_path / "out", **QUICK)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_experts_that_are_never_multiplied_by_are_not_called_calibrated(model_of, tmp_path):
    report = ms.quantize_checkpoint(model_of("dbrx"), tmp_path / "out", layout="native", **QUICK)
    (warning,) = [text for text in report.warnings if "to rounding" in text]
    assert "mlp.w2` and 3 more" in warning


def test_a_missing_expert_is_refused_by_its_layer(model_of, tmp_path):
    name = "model.layers.2.mlp.experts.3.up_proj.weight"
    source = edit(copy_of(model_of("glm4_moe"), tmp_path), lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match="`model.layers.2.mlp.experts.gate_up_proj`.* missing"):
        ms.evaluate(source, source, text=HELD_OUT, windows=1)


REMOTE_CODE = """
import pathlib, transformers

pathlib.Path({marker!r}).touch()

class Config(transformers.LlamaConfig):
    model_type = "homemade"

class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


def test_remote_code_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "modeling_it.Config", "AutoModelForCausalLM": "modeling_it.Model"}
    source = edit(copy_of(LLAMA, tmp_path), model_type="homemade", auto_map=classes)
    (source / "modeling_it.py").write_text(REMOTE_CODE.format(marker=str(tmp_path / "ran")))
    with pytest.raises(ValueError, match="only with --trust-remote-code"):
        ms.quantize_checkpoint(source, tmp_path / "out", **QUICK)
    assert not (tmp_path / "ran").exists()

    flags = ["--calibrate", TEXT, "--text-only", "--windows", 1, "--trust-remote-code"]
    done = run_command("quantize", source, tmp_path / "out", *flags)
    assert "in transformers on cpu" in done.stderr and "calibrated" in done.stdout
    assert (tmp_path / "ran").exists()


def test_a_tokenizer_that_only_transformers_knows_gives_the_same_tokens(tmp_path):
    source = copy_of(LLAMA, tmp_path)
    (source / "tokenizer.json").unlink()
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(source)
    ids = torch.tensor([[byte + 3 for byte in Path(HELD_OUT).read_bytes()[:512]]])
    expected = dense_model(source)(ids, labels=ids).loss.exp().item()
    score = ms.evaluate(source, source, text=HELD_OUT, windows=1, device="cpu")
    assert score.ppl == pytest.approx(expected, rel=1e-4)


def test_a_device_needs_calibration_and_must_exist(tmp_path):
    with pytest.raises(ValueError, match="only calibration runs the model"):
        ms.quantize_checkpoint(LLAMA, tmp_path / "out", device="cpu")
    with pytest.raises(ValueError, match="cannot use the device `cuda:99`"):
        ms.evaluate(LLAMA, LLAMA, device="cuda:99")


def test_both_runners_find_the_same_cache_scales_and_apply_them(tmp_path):
    outs = [tmp_path / name for name in ["own", "transformers"]]
    for out, device in zip(outs, [None, "cpu"], strict=True):
        ms.quantize_checkpoint(TRAINED, out, gpu="hopper", kv_cache="fp8", device=device, **QUICK)
    own, found = (load_file(out / "model.safetensors") for out in outs)
    keys = [name for name in own if name.endswith(".k_scale")]
    assert len(keys) == 3
    assert [float(found[key]) for key in keys] == pytest.approx(
        [float(own[key]) for key in keys], rel=0.1
    )
    assert losses(TRAINED, outs, 4, device="cpu") == pytest.approx(
        losses(TRAINED, outs, 4), rel=0.1
    )
