"""The runs that one model goes through, and what comes of each."""

import itertools
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from make_fixtures.models import sample_text, train_tokenizer
from sweep import converter, llama_cpp, tiny, vision
from sweep.command import in_any_family
from sweep.engines import CHECKS
from sweep.families import UNLIKE_CONVERTER, Subject
from sweep.reference import TEXT, Reference, Source, load, median_error
from sweep.servers import CAPABILITIES, TILE_LEN
from tools import Refused, microscale, run

FORMATS = {
    "compressed-tensors": ["mxfp4", "mxfp6", "mxfp8", "nvfp4", "fp8"],
    "mlx": ["mxfp4", "mxfp8", "nvfp4"],
    "gguf": ["mxfp4", "nvfp4", "mxint8"],
    "gpt-oss": ["mxfp4"],
}
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
RARER_SELECTIONS = ["keep kinds", "set layers", "keep experts", "set experts", "set head", "mix"]
LEAST_SHARE_OF_A_MIXTURE = 0.85
BRIEFLY = [f"--calibrate={TEXT}", "--text-only", "--windows=2"]
#: For each maker: the layers that are copied, and the projection and three norms beside them.
MTP_LAYERS = {
    "qwen": (
        {3: "mtp.layers.0."},
        ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"],
    ),
    "glm": (
        {3: "model.layers.4."},
        [f"model.layers.4.{name}" for name in ["eh_proj", "enorm", "hnorm", "shared_head.norm"]],
    ),
    "nemotron": (
        {2: "mtp.layers.0.", 3: "mtp.layers.1."},
        [f"mtp.layers.{name}" for name in ["0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm"]],
    ),
}


@dataclass(frozen=True)
class Cell:
    layout: str
    format: str
    selection: str = "default"
    dtype: str = "bf16"


@dataclass
class Outcome:
    cell: Cell
    refusal: str | None = None
    # The engines that the summary names, and the option of each.
    engines: dict[str, str | None] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    decoder_share: float = 0


NVFP4_HEADS = [Cell(layout, "nvfp4", "narrow head") for layout in ["mlx", "gguf"]]
DEFAULT_MIXES = [Cell(layout, "mxfp4", "no flags") for layout in ["mlx", "gguf"]]
COMPANIONS = [Cell("gguf", "mxfp4", "ggml types")]
SERVER_CELLS = [
    Cell("compressed-tensors", "nvfp4", "no flags"),
    Cell("compressed-tensors", "fp8", "narrow head"),
    Cell("compressed-tensors", "fp8-block", "where it fits"),
    Cell("compressed-tensors", "fp8", "cache"),
    Cell("modelopt", "nvfp4", "cache"),
    Cell("quark", "fp8", "cache"),
]
# These take a process of transformers each, or the newer llama.cpp's source.
SLOW_GGUFS = [Cell("gguf", "mxfp4", "calibrated mix"), Cell("gguf", "bf16", "converter")]
GGML_TYPES = ["q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", "iq4_nl", "q5_0", "q8_0"]


def all_cells() -> list[Cell]:
    pairs = [(layout, kind) for layout, kinds in FORMATS.items() for kind in kinds]
    product = itertools.product(DTYPES, pairs, ["default", "keep layers"])
    usual = [Cell(layout, kind, selection, dtype) for dtype, (layout, kind), selection in product]
    rarer = [Cell(layout, "mxfp4", entry) for layout in FORMATS for entry in RARER_SELECTIONS]
    return usual + rarer + NVFP4_HEADS + DEFAULT_MIXES + COMPANIONS + SERVER_CELLS + SLOW_GGUFS


def quick_cells() -> list[Cell]:
    """Every layout, format and type, but not every combination. A mix stands for `set layers`."""
    cells = NVFP4_HEADS[1:] + DEFAULT_MIXES + COMPANIONS + SERVER_CELLS
    for layout, kinds in FORMATS.items():
        cells += [Cell(layout, kind) for kind in kinds]
        cells += [
            Cell(layout, "mxfp4", "keep layers", "f32"),
            Cell(layout, "mxfp4", "keep kinds", "f16"),
        ]
        cells += [Cell(layout, "mxfp4", selection) for selection in RARER_SELECTIONS[2:]]
    return cells


def gpu_cells() -> list[Cell]:
    """Each GPU's recipe in each layout, and every format of the vendors' layouts."""
    layouts = ["compressed-tensors", "modelopt", "quark"]
    cells = [Cell(layout, gpu, "gpu") for layout in layouts for gpu in CAPABILITIES]
    kinds = ["mxfp4", "mxfp8", "nvfp4", "fp8", "fp8-block"]
    cells += [Cell(layout, kind, "where it fits") for layout in layouts for kind in kinds]
    return [*cells, SERVER_CELLS[0]]


def selection_flags(cell: Cell, tensors: list[dict[str, Any]]) -> list[str]:
    """`tensors` are those of the report of a default run."""
    packed = [tensor["name"] for tensor in tensors if tensor["format"]]
    stem = re.split(r"\.\d+\.", max(packed, key=lambda name: ".0." in name))[0].rpartition(".")[2]
    layers = f"*{stem}.{{0,1,3}}.*"
    kinds = sorted({name.removesuffix(".weight").rpartition(".")[2] for name in packed})
    experts = "*{.experts.,moe.input_linear,moe.output_linear}*"
    other = "mxint8" if cell.layout == "gguf" else "mxfp8"
    return {
        "default": [],
        "calibrated mix": BRIEFLY,
        "no flags": [],
        "where it fits": [],
        "gpu": ["--gpu", cell.format, *BRIEFLY],
        "cache": ["--kv-cache=fp8", "--effort=low", "--keep=*layers.0.*", *BRIEFLY],
        "ggml types": [
            f"--set={name}={kind}" for name, kind in zip(packed, itertools.cycle(GGML_TYPES))
        ],
        "keep layers": ["--keep", layers],
        "keep kinds": ["--keep", f"*.{{{','.join(kinds[1::3])}}}"],
        "keep experts": ["--keep", experts],
        "set layers": ["--set", f"{layers}={other}"],
        "set experts": ["--format", other, "--set", f"{experts}=mxfp4"],
        "set head": ["--set", f"*{{lm_head,embed_tokens}}={other}"],
        "narrow head": ["--set", f"*{{lm_head,embed_tokens}}={cell.format}"],
        # A quarter more than MXFP4 takes, with room for the tokenizer.
        "mix": ["--target-size", str(sum(tensor["bytes"] for tensor in tensors) * 5 // 4 + 30_000)],
    }[cell.selection]


def decoder_share(tensors: list[dict[str, Any]]) -> float:
    outside = {"embedding", "output head", "vision or audio tower"}
    inside = [t for t in tensors if t["kept"] not in outside and len(t["shape"]) > 1]
    sizes = [(torch.Size(tensor["shape"]).numel(), tensor["format"]) for tensor in inside]
    return sum(size for size, kind in sizes if kind) / sum(size for size, _ in sizes)


def transpose_experts(file: Path) -> None:
    """For a family that is published the other way round than transformers saves it."""
    tensors = load_file(file)
    tensors |= {
        name: entry.mT.contiguous() for name, entry in tensors.items() if ".experts." in name
    }
    save_file(tensors, file, {"format": "pt"})


def as_deepseek_fp8(folder: Path) -> Source:
    """Rounds a saved model's layers to FP8 in tiles, and stores them as DeepSeek does."""
    file, config = folder / "model.safetensors", folder / "config.json"
    tensors = load_file(file)
    stored: dict[str, Any] = {}
    for name, weight in tensors.items():
        if re.search(r"_proj(_with_mqa)?\.weight", name):
            amaxes = torch.max_pool2d(weight.abs().float()[None], TILE_LEN, ceil_mode=True)[0]
            each = (amaxes / 448).kron(torch.ones(TILE_LEN, TILE_LEN))[
                : len(weight), : weight.shape[1]
            ]
            codes = (weight / each).to(torch.float8_e4m3fn)
            stored |= {name: codes, f"{name}_scale_inv": amaxes / 448}
            tensors[name] = codes.float() * each
    save_file(tensors, file, {"format": "pt"})
    source = Source(folder, load(folder, torch.float32))
    save_file(tensors | stored, file, {"format": "pt"})
    method = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": method}, indent=2)
    )
    return source


def add_mtp_layer(folder: Path) -> None:
    """transformers builds no layer for multi-token prediction, so the last ones stand in."""
    file, path = folder / "model.safetensors", folder / "config.json"
    tensors, config = load_file(file), json.loads(path.read_text())
    copies, names = MTP_LAYERS[config["model_type"].partition("_")[0].rstrip("0123456789")]
    for name, values in list(tensors.items()):
        for layer, prefix in copies.items():
            if rest := name.partition(f".layers.{layer}.")[2]:
                tensors[prefix + rest] = values.flip(0)
    for name, shape in zip(
        names, [(tiny.HIDDEN, 2 * tiny.HIDDEN), *[(tiny.HIDDEN,)] * 3], strict=True
    ):
        tensors[f"{name}.weight"] = (0.06 * torch.randn(shape)).to(values.dtype)
    save_file(tensors, file, {"format": "pt"})
    config["num_nextn_predict_layers"] = 1
    path.write_text(json.dumps(config, indent=2))


class Bench:
    """One model, saved in each type."""

    def __init__(self, subject: Subject, work: Path) -> None:
        self.work, self.subject = work, subject
        self.sources = {}
        tokenizer = train_tokenizer(sample_text())
        spare = (f"<spare {token}>" for token in range(len(tokenizer), tiny.VOCABULARY - 1))
        tokenizer.add_tokens([*spare, "[IMG_BREAK]"])
        for name, dtype in DTYPES.items():
            model = tiny.build(subject.model_type, subject.options).to(dtype)
            model.save_pretrained(work / name, save_original_format=not subject.is_saved_as_loaded)
            if subject.model_type == "qwen3_vl_moe":
                transpose_experts(work / name / "model.safetensors")
            tokenizer.save_pretrained(work / name)
            if subject.model_type in vision.PROCESSORS:
                vision.processor_of(subject.model_type).save_pretrained(work / name)
            self.sources[name] = Source(work / name, load(work / name, torch.float32))
            if subject.name.endswith(":mtp"):
                add_mtp_layer(work / name)
            if subject.name.endswith(":fp8"):
                self.sources[name] = as_deepseek_fp8(work / name)
        self.tensors = microscale(
            "quantize", work / "bf16", work / "x", "--dry-run", "--layout=native"
        )["tensors"]
        self.is_mixture = any(re.search(r"experts|moe", tensor["name"]) for tensor in self.tensors)

    def run(self, cell: Cell) -> Outcome:
        output = self.work / ("it's.gguf" if cell.layout == "gguf" else "it's")
        if cell.selection == "converter":
            return self.against_converter(cell, output)
        flags = selection_flags(cell, self.tensors)
        if "--format" not in flags and cell.selection not in ["no flags", "gpu", "calibrated mix"]:
            flags += ["--format", cell.format]
        try:
            report = in_any_family(
                "quantize",
                self.work / cell.dtype,
                output,
                "--force",
                "--layout",
                cell.layout,
                *flags,
            )
        except Refused as error:
            return Outcome(cell, refusal=str(error))
        engines = {engine["name"]: engine["load_option"] for engine in report["engines"]}
        outcome = Outcome(cell, engines=engines, decoder_share=decoder_share(report["tensors"]))
        is_default = cell.selection == "default" and cell.layout != "gpt-oss"
        if is_default and self.is_mixture and outcome.decoder_share < LEAST_SHARE_OF_A_MIXTURE:
            outcome.faults.append(f"only {outcome.decoder_share:.0%} of the decoder is quantized")
        outcome.faults += self.faults(output, cell, report)
        return outcome

    def against_converter(self, cell: Cell, output: Path) -> Outcome:
        home, source = llama_cpp.NEWER / "llama.cpp", self.work / cell.dtype
        if not home.exists():
            return Outcome(cell, faults=["scripts/build_llama_cpp has not fetched the converter"])
        try:
            report = microscale("dequantize", source, output, "--force")
        except Refused as error:
            return Outcome(cell, refusal=str(error))
        files = filter(None, [output, report["mmproj"]])
        try:
            found = run(sys.executable, "-I", converter.__file__, home, source, *files)
        except RuntimeError as error:
            found = f"the converter fails: {' '.join(str(error).split())[-300:]}"
        faults = [] if self.subject.name in UNLIKE_CONVERTER else found.splitlines()
        microscale("dequantize", self.work / "f32", output, "--force")
        expected = tiny.outputs(self.sources["f32"].model)
        for build, logits in llama_cpp.answers(output, tokens=tiny.TOKENS).items():
            if not (distance := median_error(expected, torch.tensor(logits))) < 0.005:
                faults.append(f"the {build} llama.cpp is off by {distance:.3f} on dense weights")
        return Outcome(cell, faults=faults)

    def faults(self, output: Path, cell: Cell, report: dict[str, Any]) -> Iterator[str]:
        try:
            reference = Reference(self.sources[cell.dtype], output, report)
        except Exception as error:
            if report["engines"] or not isinstance(error, Refused):
                yield f"dequantize: {summary(error)}"
            return
        for engine in report["engines"]:
            try:
                CHECKS[engine["name"]](output, engine, reference)
            except Exception as error:
                yield f"{engine['name']}: {summary(error)}"
        if cell.layout == "gguf" and cell.selection in ["no flags", "calibrated mix"]:
            yield from self.faults_of_sight(output, report)
        if cell.selection == "gpu" and cell.layout == "compressed-tensors":
            supports = [engine["gpus"].get(cell.format) for engine in report["engines"]]
            if "as-declared" not in supports:
                yield "no server runs it as declared on its GPU"

    def faults_of_sight(self, output: Path, report: dict[str, Any]) -> Iterator[str]:
        model = self.sources["bf16"].model
        try:
            if report["mmproj"]:
                vision.check(output, report["mmproj"], model)
            elif model.config.model_type in vision.PROCESSORS:
                yield f"it has no mmproj: {report['warnings']}"
        except Exception as error:
            yield f"mmproj: {summary(error)}"


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def run_all(subject: Subject, cells: list[Cell]) -> list[Outcome]:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        bench = Bench(subject, Path(folder))
        return [bench.run(cell) for cell in cells]
