"""Set-up shared by the tests and the docstring examples."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace["torch"] = torch
    torch.manual_seed(0)
