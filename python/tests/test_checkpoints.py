"""Checkpoints, against safetensors and against the command."""

import dataclasses
import io
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import microscale as ms
import microscale.torch
from support import LLAMA, PACKED_LLAMA, UP, command_json, contents, run_command


def test_a_checkpoint_has_what_safetensors_reads():
    expected = safetensors.torch.load_file(f"{LLAMA}/model.safetensors")
    with ms.open(LLAMA) as checkpoint:
        assert list(checkpoint) == checkpoint.keys() == sorted(expected)
        assert (checkpoint.layout, checkpoint.config()["model_type"]) == ("dense", "llama")
        assert checkpoint.info(UP).stored_type == "BF16"
        assert torch.equal(checkpoint.array(UP, dtype=torch.bfloat16), expected[UP])
        np.testing.assert_array_equal(
            checkpoint.array(UP, slice(-3, None)), expected[UP][-3:].float()
        )
    with pytest.raises(ValueError, match="closed"):
        checkpoint.keys()

    with ms.open(PACKED_LLAMA) as checkpoint:
        tensor = checkpoint.tensor(UP)
        assert checkpoint.tensor(UP, slice(2, 5)) == tensor[2:5]
        np.testing.assert_array_equal(checkpoint.array(UP), tensor.dequantize())


def test_metadata_is_what_the_layout_has_not_put_there(tmp_path):
    metadata = {"format": "pt", "author": "é"}
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "a.safetensors", metadata)
    assert ms.open(tmp_path / "a.safetensors").metadata() == {"author": "é"}


def test_bfloat16_of_mlx_is_saved_as_it_is(tmp_path):
    values = torch.randn(3, 4).bfloat16()
    array = mx.array(values.float().numpy()).astype(mx.bfloat16)
    ms.save(tmp_path / "a.safetensors", {"turned": array.T, "scalar": array[1, 2]})
    saved = safetensors.torch.load_file(tmp_path / "a.safetensors")
    torch.testing.assert_close(saved, {"turned": values.T, "scalar": values[1, 2]}, rtol=0, atol=0)


def test_arrays_of_any_type_are_saved_as_they_are(tmp_path):
    tensors = {
        "brain": torch.randn(3, 4).bfloat16().T,
        "narrow": torch.randn(5).to(torch.float8_e4m3fn),
        "steps": torch.tensor(2**62 + 1),
        "mask": torch.tensor([True, False]),
        "nothing": torch.ones(0, 3),
        "parameter": torch.nn.Parameter(torch.randn(4, 1)[:, 0]),
    }
    arrays = {
        "big-endian": np.arange(6, dtype=">i4")[::-2],
        "ml": np.float32([1.5]).astype(ml_dtypes.bfloat16),
        "scalar": np.float32(2),
    }
    packed = ms.quantize(torch.randn(3, 40, 5), "nvfp4", axis=1)
    ms.save(tmp_path / "a.safetensors", tensors | arrays | {"packed": packed})

    read = safetensors.torch.load_file(tmp_path / "a.safetensors")
    for name, entry in (tensors | arrays).items():
        assert (read[name].tolist(), read[name].shape) == (entry.tolist(), entry.shape)
    assert [read[name].dtype for name in tensors] == [entry.dtype for entry in tensors.values()]
    with ms.open(tmp_path / "a.safetensors") as checkpoint:
        assert checkpoint.tensor("packed") == packed
        assert checkpoint.array("steps") == 2**62 + 1

    with pytest.raises(FileExistsError):
        ms.save(tmp_path / "a.safetensors", {"packed": packed})
    with pytest.raises(TypeError, match="'text'"):
        ms.save(tmp_path / "b.safetensors", {"text": "words"})


def assert_is_json(report, expected):
    """Also that no field is missing, however deep."""

    def plain(value):
        if dataclasses.is_dataclass(value):
            return {name: plain(entry) for name, entry in vars(value).items() if name != "_text"}
        if isinstance(value, dict):
            return {name: plain(entry) for name, entry in value.items()}
        if isinstance(value, list | tuple):
            return [plain(entry) for entry in value]
        return None if value == math.inf else value

    assert plain(report) == expected
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("command", "source", "name", "keywords", "flags"),
    [
        (
            "quantize",
            LLAMA,
            "out",
            {
                "format": "nvfp4",
                "set": {"*.down_proj": "mxfp8"},
                "keep": "*.o_proj",
                "max_shard_size": 20_000,
            },
            "--format nvfp4 --set *.down_proj=mxfp8 --keep *.o_proj --max-shard-size 20kB",
        ),
        ("quantize", LLAMA, "out.gguf", {"target_size": "60kB"}, "--target-size 60kB"),
        (
            "quantize",
            LLAMA,
            "out",
            {"layout": "mlx", "scale_rule": "mse", "dtype": torch.float16},
            "--layout mlx --scale-rule mse --dtype f16",
        ),
        (
            "quantize",
            LLAMA,
            "out",
            {
                "calibrate": "fixtures/text.txt",
                "windows": 3,
                "seed": 5,
                "dynamic_activations": True,
            },
            "--calibrate fixtures/text.txt --windows 3 --seed 5 --dynamic-activations",
        ),
        ("dequantize", PACKED_LLAMA, "out", {"dtype": np.float32}, "--dtype f32"),
        ("convert", PACKED_LLAMA, "out", {"layout": "native"}, "--layout native"),
    ],
)
def test_a_function_writes_and_reports_what_its_command_does(
    tmp_path, command, source, name, keywords, flags
):
    out, function = tmp_path / name, getattr(ms, f"{command}_checkpoint")
    planned = function(source, out, dry_run=True, **keywords)
    assert not out.exists()
    expected = command_json(command, source, out, *flags.split())
    written = contents(out)

    report = function(source, out, force=True, threads=1, **keywords)
    assert_is_json(report, expected)
    assert contents(out) == written
    assert planned.total_bytes == report.total_bytes
    assert str(report).startswith(f"Output     {out}\n")


def test_a_function_measures_what_its_command_does(tmp_path):
    text = {"text": "fixtures/text.txt", "windows": 1, "window_len": 64}
    flags = ["--text", "fixtures/text.txt", "--windows", 1, "--window-len", 64]
    for report, words in [
        (
            ms.inspect(PACKED_LLAMA, filter="*.mlp.*"),
            ["inspect", PACKED_LLAMA, "--filter", "*.mlp.*"],
        ),
        (ms.check(PACKED_LLAMA), ["check", PACKED_LLAMA]),
        (
            ms.compare(LLAMA, PACKED_LLAMA, html=tmp_path / "a.html"),
            ["compare", LLAMA, PACKED_LLAMA],
        ),
        (ms.evaluate(LLAMA, PACKED_LLAMA, **text), ["eval", LLAMA, PACKED_LLAMA, *flags]),
        (
            ms.evaluate(LLAMA, formats=["mxfp4", "nvfp4"], **text),
            ["eval", LLAMA, "--formats", "mxfp4,nvfp4", *flags],
        ),
    ]:
        assert_is_json(report, command_json(*words))
        assert f"{report}\n" == run_command(*words).stdout
    assert "<h1>" in (tmp_path / "a.html").read_text()
    assert ms.compare(LLAMA, LLAMA).error.snr_db == math.inf


def test_a_saved_recipe_repeats_its_output(tmp_path):
    first, again, recipe = tmp_path / "a.gguf", tmp_path / "b.gguf", tmp_path / "recipe.json"
    ms.quantize_checkpoint(LLAMA, first, target_size=60_000, save_recipe=recipe)
    ms.quantize_checkpoint(LLAMA, again, recipe=recipe)
    assert contents(first) == contents(again)


def test_given_tensors_are_written_as_they_are_under_any_prefix(tmp_path):
    given = ms.quantize(torch.randn(64, 64), "mxfp8")
    for index, name in enumerate([UP, UP.removeprefix("model."), f"0.auto_model.{UP}"]):
        with pytest.warns(UserWarning, match="leave .* to rounding"):
            report = ms.quantize_checkpoint(LLAMA, tmp_path / str(index), tensors={name: given})
        assert ms.open(tmp_path / str(index)).tensor(UP) == given
        assert {entry.format for entry in report.tensors} == {None, "mxfp8-e4m3"}
    with pytest.raises(KeyError, match="has no tensor .*tower"):
        ms.quantize_checkpoint(
            LLAMA, tmp_path / "out", tensors={UP.replace("model", "tower"): given}
        )
    with pytest.raises(ValueError, match="several places"):
        ms.quantize_checkpoint(LLAMA, tmp_path / "out", tensors={"mlp.up_proj.weight": given})
    with pytest.raises(KeyError, match="has no tensor .*layers.7"):
        ms.quantize_checkpoint(LLAMA, tmp_path / "out", tensors={UP.replace("0", "7"): given})


def test_keeping_all_writes_only_the_given_tensors(tmp_path):
    tensors = {UP.replace("up_", "down_"): ms.quantize(torch.randn(64, 64))}
    report = ms.quantize_checkpoint(LLAMA, tmp_path / "out", tensors=tensors, keep="*")
    assert [entry.name for entry in report.tensors if entry.format] == list(tensors)


def test_errors_are_of_fitting_kinds_and_tell_their_place(tmp_path):
    out, broken = tmp_path / "out", tmp_path / "broken.safetensors"
    safetensors.torch.save_file({"w.weight": torch.full((2, 32), math.nan)}, broken)
    with pytest.raises(ValueError, match="cannot be quantized") as raised:
        ms.quantize_checkpoint(broken, out)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.file, error.tensor) == (str(broken), "w.weight")
    assert [entry.tensor for entry in ms.check(broken).damage] == ["w.weight"]

    broken.write_bytes(broken.read_bytes()[:-1])
    for call, kind, words in [
        (lambda: ms.open(broken), ValueError, "broken.safetensors"),
        (lambda: ms.open(tmp_path / "absent"), FileNotFoundError, "absent"),
        (lambda: ms.open(LLAMA).array("up_proj"), KeyError, "nearest"),
        (lambda: ms.open(LLAMA).tensor(UP), ValueError, "read it as an array"),
        (lambda: ms.quantize_checkpoint(LLAMA, tmp_path), FileExistsError, "already exists"),
        (lambda: ms.quantize_checkpoint(LLAMA, broken / "out"), OSError, "broken"),
        (lambda: ms.quantize_checkpoint(LLAMA, out, keep="typo"), ValueError, "matches no tensor"),
        (lambda: ms.quantize_checkpoint(LLAMA, out, set="*"), ValueError, "GLOB=FORMAT"),
        (
            lambda: ms.quantize_checkpoint(LLAMA, out, target_size="big"),
            ValueError,
            "expected a size",
        ),
        (lambda: ms.quantize_checkpoint(LLAMA, out, windows=2), ValueError, "need calibrate"),
        (
            lambda: ms.quantize_checkpoint(LLAMA, out, calibrate="absent"),
            FileNotFoundError,
            "absent",
        ),
        (
            lambda: ms.quantize_checkpoint(LLAMA, out, tensors={UP: np.ones(3)}),
            TypeError,
            "MxTensor",
        ),
        (lambda: ms.quantize_checkpoint(LLAMA, out, threads=0), ValueError, "at least 1"),
        (lambda: ms.compare(LLAMA, LLAMA, html=broken), FileExistsError, "already exists"),
        (lambda: ms.evaluate(LLAMA), ValueError, "either"),
    ]:
        with pytest.raises(kind, match=words):
            call()
    assert os.listdir(tmp_path) == [broken.name]


def test_progress_is_told_and_an_exception_there_cancels(tmp_path):
    told = []
    ms.quantize_checkpoint(LLAMA, tmp_path / "whole", progress=told.append)
    assert (told[0].done, told[-1].stage, told[-1].done) == (0, "writing", told[0].total)
    with pytest.raises(ZeroDivisionError):
        ms.quantize_checkpoint(LLAMA, tmp_path / "cancelled", progress=lambda entry: 1 / 0)
    assert os.listdir(tmp_path) == ["whole"]


def test_a_bar_is_drawn_only_in_a_terminal_or_a_notebook(monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    ms.check(LLAMA)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    ms.check(LLAMA)
    assert "checking" in terminal.getvalue() and terminal.getvalue().endswith(" \r")
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    ms.check(LLAMA)
    assert "100%" in capsys.readouterr().out


@pytest.mark.parametrize("is_command", [False, True])
def test_ctrl_c_ends_the_work_and_leaves_nothing(tmp_path, is_command):
    out = tmp_path / "out"
    arguments = f"{LLAMA!r}, {str(out)!r}, self_calibrate=True, windows=4096"
    call = f"import microscale as ms; ms.quantize_checkpoint({arguments})"
    words = ["-m", "microscale", "quantize", LLAMA, out, "--self-calibrate", "--windows", "4096"]
    # A shell has its background jobs ignore Ctrl-C.
    process = subprocess.Popen(
        [sys.executable, *(words if is_command else ["-c", call])],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not os.listdir(tmp_path) and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    complaint = process.communicate(timeout=60)[1]
    assert ("cancelled" if is_command else "KeyboardInterrupt") in complaint
    assert os.listdir(tmp_path) == []


def test_the_command_has_its_exit_statuses():
    assert run_command("--version").stdout == f"microscale {ms.__version__}\n"
    assert [run_command(*words).returncode for words in [["check", "absent"], ["nonsense"]]] == [
        1,
        2,
    ]


def test_a_source_that_is_quantized_already_gives_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="already quantized") as issued:
        report = ms.quantize_checkpoint(PACKED_LLAMA, tmp_path / "out")
    assert (report.warning_codes, issued[0].filename) == (["quantized-twice"], __file__)


def test_importing_needs_only_numpy():
    heavy = "{'torch', 'ray', 'transformers', 'ml_dtypes'}"
    code = (
        f"import sys, microscale as ms; ms.fake_quantize([1.0]); print({heavy} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_an_error_names_the_keyword_that_would_help(tmp_path):
    ms.quantize_checkpoint(LLAMA, tmp_path / "out")
    with pytest.raises(FileExistsError, match="`force=True` replaces it"):
        ms.quantize_checkpoint(LLAMA, tmp_path / "out")


@pytest.mark.parametrize(
    "saved, names",
    [
        ("model_state_dict optimizer_state_dict loss", ["bias", "weight"]),
        ("model upscaler opt", ["model.bias", "model.weight", "upscaler.bias", "upscaler.weight"]),
        ("model logit_scale optimizer", ["logit_scale", "model.bias", "model.weight"]),
        ("loss.weight scaler.weight", ["loss.weight", "scaler.weight"]),
    ],
)
def test_a_training_checkpoint_gives_every_network_and_no_optimizer(tmp_path, saved, names):
    layer = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(4)).sum().backward()
    optimizer.step()

    def value(key):
        if key.startswith("opt"):
            return optimizer.state_dict()
        return layer.state_dict() if key.startswith(("model", "up")) else torch.tensor(0.4)

    torch.save({key: value(key) for key in saved.split()}, tmp_path / "run.pt")
    assert ms.open(tmp_path / "run.pt").keys() == names


def test_an_open_checkpoint_notices_that_its_file_is_overwritten(tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file({"w": torch.ones(64)}, path)
    checkpoint = ms.open(path)
    path.write_bytes(bytes(8) + path.read_bytes())
    with pytest.raises(ValueError, match="changed"):
        checkpoint.array("w")


def test_a_progress_function_may_call_the_package(tmp_path):
    threads = ms.get_num_threads()
    ms.set_num_threads(1)
    seen = set()

    def show(_):
        seen.add((threading.current_thread(), ms.open(LLAMA).array("model.norm.weight").shape))
        ms.inspect(LLAMA)

    try:
        ms.quantize_checkpoint(LLAMA, tmp_path / "out", progress=show)
    finally:
        ms.set_num_threads(threads)
    assert seen == {(threading.current_thread(), (64,))}


def test_a_config_may_spell_infinity_as_transformers_does(tmp_path):
    config = transformers.Mamba2Config(
        vocab_size=64, hidden_size=64, num_hidden_layers=1, num_heads=4, head_dim=32, n_groups=1
    )
    model = transformers.Mamba2ForCausalLM(config)
    model.save_pretrained(tmp_path / "dense")
    assert "__float__" in (tmp_path / "dense/config.json").read_text()
    ms.quantize_checkpoint(tmp_path / "dense", tmp_path / "out")
    assert ms.open(tmp_path / "out").config()["time_step_limit"] == [0.0, float("inf")]
    assert list(microscale.torch.load(tmp_path / "out").config.time_step_limit) == [0, float("inf")]


def test_several_sizes_give_a_report_each_and_one_table(tmp_path):
    reports = ms.quantize_checkpoint(LLAMA, tmp_path / "{bits}.gguf", bits=[5, 7.5])
    files = [tmp_path / "5.gguf", tmp_path / "7.5.gguf"]
    assert [report.output for report in reports] == list(map(str, files))
    assert "q8_0" in {tensor.format for tensor in reports[1].tensors}
    small, large = ms.evaluate(LLAMA, files, text="fixtures/text.txt", windows=1).candidates
    assert small.bits_per_weight <= 5 < large.bits_per_weight and small.kl_p99 > small.kl > large.kl
