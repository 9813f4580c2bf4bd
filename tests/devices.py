"""What the tests of CUDA code share."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def needs_card(test):
    """`pytest -m cuda` selects these."""
    skip = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
    return pytest.mark.cuda(skip(test))


def run_module(*arguments, **variables):
    """Triton chooses between compiler and interpreter on import, so each gets a process."""
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[1],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
