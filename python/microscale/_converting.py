"""The commands that write a checkpoint: quantize, dequantize, and convert to another layout."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any, overload

from . import _native
from ._arrays import Dtype, name_of
from ._callbacks import Callbacks, ProgressOption, monitoring
from ._checkpoint import opened
from ._names import as_stored
from ._options import (
    Device,
    Formats,
    Globs,
    Size,
    StrPath,
    Text,
    file_or_documents,
    flags,
    patterns,
)
from ._reports import Report, read
from ._tensor import MxTensor, inner_of


@overload
def quantize_checkpoint(
    source: StrPath,
    out: StrPath,
    format: str | None = None,
    *,
    bits: list[float] | tuple[float, ...],
    **keywords: Any,
) -> list[Report]: ...


@overload
def quantize_checkpoint(
    source: StrPath,
    out: StrPath,
    format: str | None = None,
    *,
    bits: float | None = None,
    **keywords: Any,
) -> Report: ...


def quantize_checkpoint(  # type: ignore[misc]  # The overloads leave the keywords to this.
    source: StrPath,
    out: StrPath,
    format: str | None = None,
    *,
    adapter: StrPath | None = None,
    layout: str | None = None,
    gpu: str | None = None,
    scale_rule: str | None = None,
    keep: Globs = (),
    set: Formats = (),
    tensors: Mapping[str, MxTensor] | None = None,
    target_size: Size | None = None,
    bits: float | list[float] | tuple[float, ...] | None = None,
    recipe: StrPath | None = None,
    save_recipe: StrPath | None = None,
    dtype: Dtype = None,
    dynamic_activations: bool = False,
    kv_cache: str | None = None,
    calibrate: Text | None = None,
    self_calibrate: bool = False,
    imatrix: StrPath | None = None,
    text_only: bool = False,
    effort: str | None = None,
    windows: int | None = None,
    seed: int = 0,
    device: Device = None,
    trust_remote_code: bool = False,
    force: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    max_shard_size: Size | None = None,
    base_model: str | None = None,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Report | list[Report]:
    """Quantizes a model's linear layers and experts, as `microscale quantize` does.

    The output appears whole or not at all, also after Ctrl-C. What the report warns of is also
    issued as a `UserWarning`.

    >>> report = ms.quantize_checkpoint("fixtures/models/llama", folder / "out", keep="*.down_proj")
    >>> report.layout, report.error.snr_db > 18
    ('compressed-tensors', True)

    Args:
        source: A folder, a `.safetensors`, `.gguf` or PyTorch file, or a Hugging Face id.
        out: A folder, or one file if it ends in `.safetensors` or `.gguf`.
        format: An MX format or `nvfp4`; for GPU servers also `fp8` or `fp8-block`; in a GGUF also
            one of ggml's, such as `q4_k`. By default the one that most of `tensors` have; else a
            mix at the usual 4-bit size for GGUF and MLX, `mxfp4` for Quark, gpt-oss, the native
            layout and most experts, and `nvfp4` for all others.
        adapter: A PEFT LoRA to merge first. One that is given as `source` finds its base model.
        layout: `compressed-tensors`, `modelopt`, `quark`, `mlx`, `gpt-oss`, `gguf`, `torchao`,
            `comfyui` or `native`. By default what suits the model and the format.
        gpu: `hopper`, `blackwell` or `mi355` chooses what suits that GPU, wherever the other
            keywords leave that open. If that needs calibration, the model can sample the text.
        scale_rule: `floor`, `even`, `ceil`, `rceil`, `mse` or `ocp-1.1`.
            By default the one measured best.
        keep: Globs of tensors or modules that stay dense. They win over `set`.
        set: A format for each glob, even of matrices that are kept by default. The last one wins.
        tensors: Written as they are, in place of the source's, whatever `keep` says. They may go
            by the names of a torch model's parameters, as those of `microscale.torch` do.
        target_size: Mixes formats so that the whole output fits and loses least. A `format` is
            then the narrowest.
        bits: The same, for so many bits a weight. A list of sizes needs `{bits}` in `out`, and
            gives a list of reports.
        recipe: A file that `save_recipe` wrote, in place of `format`.
        save_recipe: Where to write the formats that were chosen, also in a dry run.
        dtype: The type of the tensors that stay dense. By default each keeps its own.
        dynamic_activations: Tells engines to quantize activations too.
        kv_cache: `fp8` tells engines to hold keys and values so, under calibrated scales.
        calibrate: A file of plain text or JSON Lines, or a list of documents, to calibrate a
            language model on. The model samples some more, unless `text_only` is set.
        self_calibrate: Calibrates on text that the model samples, from `seed`.
        imatrix: llama.cpp's importance matrix, for a GGUF of any architecture.
        effort: `low` calibrates in one pass, for ranges and the importance of channels. `high`
            takes about five times as long as `normal`, and loses less.
        windows: The most windows of 512 tokens to calibrate on.
        device: Runs the model in transformers, on `cpu`, `cuda` or `mps`. By default it runs only
            the families that the built-in forward pass lacks, on a GPU if there is one.
        trust_remote_code: Lets transformers run the Python files that come with the model.
        force: Replaces the checkpoint at `out`; other files there stay.
        resume: Keeps finished work when interrupted, and goes on from it.
        dry_run: Only reports what would be written.
        base_model: The source's Hugging Face id, for the card, where the source is a local folder.
        threads: By default `get_num_threads()`.
        progress: Whether to draw a bar, which by default a terminal or a notebook gets; or a
            function that is given each `Progress`, and may raise to cancel.
    """
    calibrate, documents = file_or_documents(calibrate)
    with monitoring(progress, threads) as callbacks:
        checkpoint = opened(source).whole_model(adapter)
        given = as_stored(checkpoint, tensors or {})
        options = flags(
            out,
            format=format_for(format, recipe, given),
            layout=layout,
            gpu=gpu,
            scale_rule=scale_rule,
            set=patterns(set, keep),
            target_size=target_size,
            bits=list(bits) if isinstance(bits, tuple) else bits,
            imatrix=imatrix,
            base_model=base_model,
            recipe=recipe,
            save_recipe=save_recipe,
            dtype=None if dtype is None else name_of(dtype),
            dynamic_activations=dynamic_activations,
            kv_cache=kv_cache,
            calibrate=calibrate,
            self_calibrate=self_calibrate,
            text_only=text_only,
            effort=effort,
            windows=windows,
            seed=seed or None,
            device=device,
            trust_remote_code=trust_remote_code,
            force=force,
            resume=resume,
            max_shard_size=max_shard_size,
        )
        plans = _native.Plan.quantize(checkpoint, options, inners_of(given), documents, callbacks)
        shown = [_carry_out(plan, dry_run, callbacks) for plan in plans]
    reports = list(map(report_of, shown))
    return reports if isinstance(bits, list | tuple) else reports[0]


def dequantize_checkpoint(
    source: StrPath,
    out: StrPath,
    *,
    adapter: StrPath | None = None,
    dtype: Dtype = None,
    to_transformers: bool = False,
    force: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    max_shard_size: Size | None = None,
    base_model: str | None = None,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Report:
    """Decodes a quantized checkpoint to a plain one, as `microscale dequantize` does.

    `dtype` is by default the config's, or else bfloat16. `to_transformers` gives a GGUF or a
    checkpoint of mlx-lm's the names, config and tokenizer that transformers loads. The other
    keywords are those of `quantize_checkpoint`.

    >>> ms.dequantize_checkpoint("fixtures/layouts/ct-mxfp4/model", folder / "plain").layout
    'dense'
    """
    dtype = None if dtype is None else name_of(dtype)
    options = flags(
        out,
        dtype=dtype,
        to_transformers=to_transformers,
        force=force,
        resume=resume,
        max_shard_size=max_shard_size,
        base_model=base_model,
    )
    with monitoring(progress, threads) as callbacks:
        plan = _native.Plan.dequantize(opened(source).whole_model(adapter), options)
        shown = _carry_out(plan, dry_run, callbacks)
    return report_of(shown)


def convert_checkpoint(
    source: StrPath,
    out: StrPath,
    layout: str | None = None,
    *,
    force: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    max_shard_size: Size | None = None,
    base_model: str | None = None,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Report:
    """Writes the same codes and scales in another layout, as `microscale convert` does.

    A `.gguf` file needs no `layout`. The keywords are those of `quantize_checkpoint`.

    >>> source = "fixtures/layouts/ct-mxfp4/model"
    >>> ms.convert_checkpoint(source, folder / "for-mlx", "mlx").loaded_by
    ['mlx-lm']
    """
    options = flags(
        out,
        layout=layout,
        force=force,
        resume=resume,
        max_shard_size=max_shard_size,
        base_model=base_model,
    )
    with monitoring(progress, threads) as callbacks:
        shown = _carry_out(_native.Plan.convert(opened(source), options), dry_run, callbacks)
    return report_of(shown)


def format_for(
    format: str | None, recipe: StrPath | None, given: Mapping[str, MxTensor]
) -> str | None:
    """Without a format or a recipe, the one that most of the given tensors have."""
    if format is not None or recipe is not None:
        return format
    counts = Counter(inner_of(tensor).format for tensor in given.values())
    return max(counts, key=counts.__getitem__, default=None)


def inners_of(tensors: Mapping[str, MxTensor]) -> list[tuple[str, _native.Tensor, float | None]]:
    return [(name, inner_of(tensor), tensor.input_amax) for name, tensor in tensors.items()]


def report_of(shown: dict[str, str]) -> Report:
    report = read(Report, shown)
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=3)
    return report


def _carry_out(plan: _native.Plan, dry_run: bool, callbacks: Callbacks) -> dict[str, str]:
    return plan.report() if dry_run else plan.run(callbacks)
