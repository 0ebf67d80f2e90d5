"""A local cluster of two nodes."""

import contextlib
import os
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import torch
from ray.cluster_utils import Cluster

import microscale as ms
import microscale.ray
from support import LLAMA, UP, contents

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    # Without this file in its home, Ray asks the metadata services of clouds where it is.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    node = {"num_cpus": 1, "object_store_memory": 100 << 20}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        cluster.add_node(**node)
    ray.init(address=cluster.address, log_to_driver=False)
    yield
    ray.shutdown()
    cluster.shutdown()


@pytest.mark.parametrize(
    ("source", "name", "options"),
    [
        ("fixtures/models/mixtral", "out", {"format": "nvfp4", "max_shard_size": "20kB"}),
        (LLAMA, "out.gguf", {"target_size": "60kB"}),
        (LLAMA, "out.gguf", {"base_model": "org/name"}),
        (
            LLAMA,
            "out",
            {
                "tensors": {UP: ms.quantize(np.eye(64), "mxfp8")},
                "dtype": torch.float32,
                "keep": "*.o_proj",
            },
        ),
    ],
)
def test_the_bytes_are_those_of_one_process(tmp_path, source, name, options):
    alone = ms.quantize_checkpoint(source, tmp_path / f"alone-{name}", **options)
    shared = microscale.ray.quantize_checkpoint(source, tmp_path / name, **options)
    assert contents(tmp_path / name) == contents(tmp_path / f"alone-{name}")
    assert shared.error.snr_db == pytest.approx(alone.error.snr_db)
    assert len(os.listdir(tmp_path)) == 2


def writers_of(folder):
    """The cluster's workers that have a file open below a folder."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if any(entry.path.startswith(str(folder)) for entry in child.open_files()):
                found.append(child)
    return found


def test_a_worker_that_is_killed_within_a_part_changes_no_byte(tmp_path):
    source, out = tmp_path / "source.safetensors", tmp_path / "shared" / "out"
    ms.save(source, {f"{index}.weight": torch.randn(1024, 1024).bfloat16() for index in range(40)})
    ms.quantize_checkpoint(source, tmp_path / "alone", scale_rule="mse")
    killed, deadline = [], time.monotonic() + 120

    def kill(progress):
        assert not out.exists()
        while not killed and time.monotonic() < deadline:
            for process in writers_of(out.parent):
                process.kill()
                killed.append(process)

    microscale.ray.quantize_checkpoint(source, out, scale_rule="mse", progress=kill)
    assert killed and contents(out) == contents(tmp_path / "alone")


def test_a_failure_is_raised_as_it_would_be_here_and_leaves_nothing(tmp_path):
    source = tmp_path / "source.safetensors"
    ms.save(source, {"a.weight": np.ones((2, 32)), "b.weight": np.full((2, 32), np.nan)})
    with pytest.raises(ValueError, match="b.weight.* cannot be quantized"):
        microscale.ray.quantize_checkpoint(source, tmp_path / "out")
    assert os.listdir(tmp_path) == [source.name]


def test_an_interrupted_run_resumes(tmp_path):
    def interrupt(progress):
        if progress.done == progress.total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        microscale.ray.quantize_checkpoint(LLAMA, tmp_path / "out", resume=True, progress=interrupt)
    report = microscale.ray.quantize_checkpoint(LLAMA, tmp_path / "out", resume=True)
    ms.quantize_checkpoint(LLAMA, tmp_path / "alone")
    assert report.warnings == [] and contents(tmp_path / "out") == contents(tmp_path / "alone")


def test_the_example_of_the_docs(tmp_path):
    example = Path("docs/python.md").read_text().split("```python\n")[1].split("```")[0]
    exec(example, {"source": LLAMA, "out": tmp_path / "out"})
    ms.quantize_checkpoint(LLAMA, tmp_path / "alone", "mxfp4")
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")
