"""Set-up shared by the tests and the docstring examples."""

import os
import signal

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers have a core each, and so do their children.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """No test reads or fills the user's cache of datasets."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYG_SETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_interrupts():
    """A shell starts background jobs with Ctrl-C ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace["torch"] = torch
    torch.manual_seed(0)
