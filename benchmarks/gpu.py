"""Everything that needs a card: the CUDA tests, then the benchmark table.

It needs only torch, Triton, PyG, Numba, Lightning and pytest. Arguments go to the benchmarks.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.__main__ import main as benchmark

TESTS = (
    "tests/contract/test_devices.py",
    "tests/ops/geometry/test_operators.py",
    "tests/ops/test_cuda_layers.py",
    "tests/test_capture.py",
    "tests/training/test_whitening.py",
    "tests/test_pipeline.py",
    "tests/models/test_matching.py",
    "tests/models/test_statistician.py",
)
# Every model at full size, and the searches.
STEPS = "(training step|inference)(, 256 clouds)?$"
ROWS = rf"^`\w+` {STEPS}|^`relation`, 32|^`(context|attention_mil)`, (equal|heavy)"
ROWS += "|^`(fps|radius|knn)`.*1,024"


def main(argv: list[str]) -> int:
    if not torch.cuda.is_available():
        print("needs a CUDA card, and torch found none", file=sys.stderr)
        return 1
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", *TESTS]
    command += ["-n", "logical", "--maxprocesses", "12"] if find_spec("xdist") else []
    status = subprocess.run(command, cwd=Path(__file__).parents[1]).returncode
    return status | benchmark(["--only", ROWS, "--seconds", "0.3", *argv])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
