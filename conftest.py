"""What the tests and the examples of the Python package share."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import microscale
import microscale.torch

# On any system, this keeps a cluster on the loopback address. Ray reads it as it is imported.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


@pytest.fixture(autouse=True)
def in_checkout(
    monkeypatch: pytest.MonkeyPatch, doctest_namespace: dict[str, Any], tmp_path: Path
) -> None:
    monkeypatch.chdir(Path(__file__).parent)
    torch.manual_seed(0)
    doctest_namespace.update(
        np=np, torch=torch, ms=microscale, microscale=microscale, folder=tmp_path
    )
