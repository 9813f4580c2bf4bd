"""Everything that needs a card: the CUDA tests, then the benchmark table.

It needs only torch, Triton, PyG, Numba, Lightning and pytest. Arguments go to the benchmarks.
"""

import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.__main__ import main as benchmark
from pyg_sets.ops import backend

TESTS = (
    "tests/contract/test_devices.py",
    "tests/ops/geometry/test_operators.py",
    "tests/ops/test_fused_cuda.py",
    "tests/test_pipeline.py",
    "tests/models/test_matching.py",
    "tests/models/test_statistician.py",
)
# Every model at full size, and the searches.
STEPS = "(training step|inference)(, 256 clouds)?$"
ROWS = rf"^`\w+` {STEPS}|^`relation`, 32|^`(context|attention_mil)`, (equal|heavy)"
ROWS += "|^`(fps|radius|knn)`.*1,024"
FUSED_ROWS = rf"^`(pointnet|pointnet2_ssg|pointnext_s)` {STEPS}"


def main(argv: list[str]) -> int:
    if not torch.cuda.is_available():
        print("needs a CUDA card, and torch found none", file=sys.stderr)
        return 1
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", *TESTS]
    status = subprocess.run(command, cwd=Path(__file__).parents[1]).returncode
    for backend.fused_cuda, rows in (False, ROWS), (True, FUSED_ROWS):
        print(f"\nFused linear + max kernel: {'on' if backend.fused_cuda else 'off'}")
        status |= benchmark(["--only", rows, "--seconds", "0.5", *argv])
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
