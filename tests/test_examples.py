"""Each example runs as a user would run it, and checks its own answers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example_runs(example, tmp_path):
    if "import torch" in example.read_text("utf-8") and not os.environ.get("CI"):
        pytest.importorskip("torch")  # it is large, so only CI installs it
    finished = subprocess.run(
        [sys.executable, example],
        cwd=tmp_path,
        env=os.environ | {"MPLBACKEND": "Agg", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout
