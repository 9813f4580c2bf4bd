import pytest

from pyg_sets.ops.backend import portable


@pytest.fixture(params=["kernels", "portable"])
def backend(request):
    """Run a test on the Numba kernels, and on the torch code that other devices use."""
    with portable(request.param == "portable"):
        yield request.param
