import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real datasets that PYG_SETS_TEST_DATA names."""
    folder = os.environ.get("PYG_SETS_TEST_DATA")
    if not folder:
        pytest.skip("needs real data: set PYG_SETS_TEST_DATA")
    return Path(folder)


@pytest.fixture(autouse=True)
def _fused_at_small_sizes(request, monkeypatch):
    """Tests of the layers reach the kernels on small inputs, and the plain code on tiny ones."""
    if request.path.parent.name in ("ops", "nn", "models", "contract"):
        monkeypatch.setattr("pyg_sets.ops.dense.FEWEST_ENTRIES", (0, 0, 0))
        monkeypatch.setattr("pyg_sets.ops.dense.FEWEST_ON_CARD", 0)
        monkeypatch.setattr("pyg_sets.nn.context.FEWEST_PRODUCTS", 200)
        monkeypatch.setattr("pyg_sets.ops.pooling._SMALL", 100)
