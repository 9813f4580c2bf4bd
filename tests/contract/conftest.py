import pytest
import torch

from tests.contract.subjects import CASES


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def module(case):
    """The module in eval mode, moved off its start so that zeros and identities hide nothing."""
    module = case.build().eval()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return module
