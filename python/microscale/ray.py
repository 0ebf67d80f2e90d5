"""Quantizing a checkpoint on a Ray cluster, whose nodes share a file system."""

import functools
import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import ray

from . import _native
from ._arrays import Dtype, name_of
from ._callbacks import Callbacks, ProgressOption, monitoring
from ._checkpoint import opened
from ._converting import format_for, inners_of, report_of
from ._names import as_stored
from ._options import Formats, Globs, Size, StrPath, flags, patterns
from ._reports import Report
from ._tensor import MxTensor

__all__ = ["quantize_checkpoint"]


def quantize_checkpoint(
    source: StrPath,
    out: StrPath,
    format: str | None = None,
    *,
    adapter: StrPath | None = None,
    layout: str | None = None,
    scale_rule: str | None = None,
    keep: Globs = (),
    set: Formats = (),
    tensors: Mapping[str, MxTensor] | None = None,
    target_size: Size | None = None,
    bits: float | None = None,
    imatrix: StrPath | None = None,
    recipe: StrPath | None = None,
    save_recipe: StrPath | None = None,
    dtype: Dtype = None,
    dynamic_activations: bool = False,
    force: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    max_shard_size: Size | None = None,
    base_model: str | None = None,
    retries: int = 3,
    progress: ProgressOption = None,
) -> Report:
    """Writes the bytes that `microscale.quantize_checkpoint` would, on the cluster of `ray.init()`.

    This process plans, holds the output's lock and commits it. Each part of the plan is a task of
    one core that writes its tensors in place, so every node needs this release, this user, and
    `source`, `adapter`, `imatrix` and `out` at these paths. A task that loses its worker or meets
    an `OSError` is tried again, `retries` times. The other keywords are those of a single process,
    but for calibration, which goes layer after layer.
    """
    with monitoring(progress) as callbacks:
        checkpoint = opened(source).whole_model(adapter)
        given = as_stored(checkpoint, tensors or {})
        output = flags(
            force=force,
            resume=resume,
            max_shard_size=max_shard_size,
            base_model=base_model,
            imatrix=imatrix and os.path.abspath(imatrix),
        )
        options = flags(
            out,
            format=format_for(format, recipe, given),
            layout=layout,
            scale_rule=scale_rule,
            set=patterns(set, keep),
            target_size=target_size,
            bits=bits,
            recipe=recipe,
            save_recipe=save_recipe,
            dtype=None if dtype is None else name_of(dtype),
            dynamic_activations=dynamic_activations,
        )
        [plan] = _native.Plan.quantize(
            checkpoint, output + options, inners_of(given), None, callbacks
        )
        if dry_run:
            return report_of(plan.report())
        job = _Job(
            source=os.path.abspath(checkpoint.path),
            adapters=[os.path.abspath(folder) for folder in checkpoint.adapters],
            flags=output
            + flags(os.path.abspath(out), layout=json.loads(plan.report()["json"])["layout"]),
            recipe=plan.recipe_json(),
            tensors=given,
        )
        shown = plan.run_shared(lambda parts: _hand_out(job, parts, retries, callbacks))
    return report_of(shown)


@dataclass(frozen=True)
class _Job:
    """What a worker needs to rebuild the driver's plan."""

    source: str
    adapters: list[str]
    flags: list[str]
    #: It has every choice made, so that no worker weighs formats again.
    recipe: str
    tensors: dict[str, MxTensor]

    def plan(self) -> _native.Plan:
        source = functools.reduce(
            _native.Checkpoint.whole_model, self.adapters, opened(self.source)
        )
        with tempfile.TemporaryDirectory() as folder:
            recipe = Path(folder, "recipe.json")
            recipe.write_text(self.recipe, "utf-8")
            options = flags(recipe=recipe) + self.flags
            return _native.Plan.quantize(
                source, options, inners_of(self.tensors), None, _ONE_THREAD
            )[0]


_ONE_THREAD = Callbacks(threads=1, show=None)
#: A worker plans once for all its parts of the last job.
_plans: dict[uuid.UUID, _native.Plan] = {}


def _run_part(key: uuid.UUID, stored_job: list["ray.ObjectRef[_Job]"], part: str) -> str:
    """The job is in a list, so that Ray fetches it only on request."""
    if key not in _plans:
        _plans.clear()
        _plans[key] = ray.get(stored_job[0]).plan()
    return _plans[key].run_part(part, _ONE_THREAD)


def _hand_out(job: _Job, parts: list[str], retries: int, callbacks: Callbacks) -> Iterator[str]:
    options = ray.remote(num_cpus=1, max_retries=retries, retry_exceptions=[OSError])
    # Ray renames the function that it is given, and would then copy its globals into the task.
    task = options(lambda *arguments: _run_part(*arguments))
    key, stored_job = uuid.uuid4(), [ray.put(job)]
    pending = [task.remote(key, stored_job, part) for part in parts]
    try:
        while pending:
            (finished,), pending = ray.wait(pending)
            result = ray.get(finished)
            if callbacks.show:
                callbacks.show("writing", len(parts) - len(pending), len(parts))
            yield result
    finally:
        for reference in pending:
            ray.cancel(reference)
