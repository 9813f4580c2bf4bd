import pytest
import torch

from pyg_sets.ops import broadcast, pool, scatter, softmax
from pyg_sets.ops.backend import portable
from pyg_sets.ops.pooling import REDUCTIONS
from pyg_sets.testing import assert_set_function, random_sets

T = torch.tensor
TWINS = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.amax(0),
    "min": lambda x: x.amin(0),
    "std": lambda x: x.std(0, correction=0),
    "logsumexp": lambda x: x.logsumexp(0),
}


@pytest.fixture(autouse=True, params=["kernels", "scatter", "torch-scatter"])
def every_backend(request, monkeypatch):
    if request.param == "torch-scatter":
        pytest.importorskip("torch_scatter")
    monkeypatch.setattr(scatter, "WITH_TORCH_SCATTER", request.param == "torch-scatter")
    with portable(request.param != "kernels"):
        yield


def twin(x, batch, reduce, size):
    sets = [x[batch == i] for i in range(size)]
    return torch.stack([TWINS[reduce](s) if len(s) else x.new_zeros(x.shape[1:]) for s in sets])


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    ("sizes", "width"),
    [
        ((0, 1, 33, 0, 100, 2, 0), 37),
        ((7, 7, 7), 1),
        ((600, 600), 70),
        ((3, 9000, 0, 40), 128),
        ((0, 0), 3),
        ((4, 2), 0),
    ],
    ids=str,
)
def test_agrees_with_a_loop(reduce, sizes, width):
    x, batch = random_sets(sizes, width)
    expected = twin(x.double(), batch, reduce, len(sizes)).float()
    mixed, ptr = torch.randperm(len(x)), T([0, *sizes]).cumsum(0)
    for actual in (
        pool(x, batch, reduce, size=len(sizes)),
        pool(x.T.contiguous().T, reduce=reduce, ptr=ptr),
        pool(x[mixed], batch[mixed], reduce, size=len(sizes)),
    ):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_contract(reduce):
    assert_set_function(lambda x, batch, size: pool(x, batch, reduce, size=size), 3)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("batch", [T([2, 0, 2, 2, 0]), None], ids=["unsorted", "one set"])
def test_first_and_second_derivatives(reduce, batch):
    x = torch.randn(5, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: pool(x, batch, reduce), x)
    assert torch.autograd.gradgradcheck(lambda x: pool(x, batch, reduce), x)


@pytest.mark.parametrize("values", [[0.0, -1, -2], [0.0, 0, 0], [-torch.inf] * 3])
@pytest.mark.parametrize("size", [1, 2])
def test_one_winner_takes_the_whole_gradient(values, size):
    x = T(values, requires_grad=True)
    out, winners = pool(x, T([0, 0, 0]), size=size, return_winners=True)
    out.sum().backward()
    assert x.grad.tolist() == [1, 0, 0]
    assert out.tolist() == [values[0], 0][:size]
    assert winners.tolist() == [0, -1][:size]


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_winners_are_the_first_of_a_tie_in_the_callers_rows(reduce):
    x, batch = random_sets((20000, 50), 64, tied=True)
    batch = batch[torch.randperm(len(x))]
    out, winners = pool(x, batch, reduce, return_winners=True)
    for i in range(2):
        holds = (x == out[i]) & (batch == i).unsqueeze(1)
        assert torch.equal(winners[i], holds.byte().argmax(0))


def test_half_precision_accumulates_in_float32():
    ptr = T([0, 1024, 1024])
    mean = pool(torch.full((1024,), 100, dtype=torch.float16), reduce="mean", ptr=ptr)
    assert mean.dtype == torch.float16
    assert mean.tolist() == [100, 0]
    total = pool(torch.ones(5000, dtype=torch.bfloat16), reduce="sum", ptr=T([0, 5000, 5000]))
    assert total[0] == T(5000, dtype=torch.bfloat16)


def test_spread_far_from_zero_and_of_a_constant():
    x = T([1e6 + 1, 1e6 - 1, 0.1, 0.1, 0.1], requires_grad=True)
    out = pool(x, T([0, 0, 1, 1, 1]), "std")
    out.sum().backward()
    assert out.tolist() == [1, 0]
    assert x.grad.tolist() == [0.5, -0.5, 0, 0, 0]


def test_infinities_in_logsumexp():
    x = T([-torch.inf, -torch.inf, torch.inf, 1, 1000, -torch.inf])
    assert pool(x, T([0, 0, 1, 1, 2, 2]), "logsumexp").tolist() == [-torch.inf, torch.inf, 1000]


def test_integers_stay_exact():
    x, batch = T([2**60 + 1, 2**60, -5]), T([0, 0, 1])
    assert pool(x, batch, "max", size=3).tolist() == [2**60 + 1, -5, 0]
    assert pool(x, batch, "sum").tolist() == [2**61 + 1, -5]
    with pytest.raises(TypeError, match="mean needs floating-point"):
        pool(x, batch, "mean")


@pytest.mark.parametrize("sizes", [(3, 0, 1, 50), (4, 4)], ids=str)
def test_softmax(sizes):
    x, batch = random_sets(sizes, 3, dtype=torch.float64)
    expected = torch.cat([part.softmax(0) for part in (2000 * x).split(sizes)])
    torch.testing.assert_close(softmax(2000 * x, batch), expected)
    x.requires_grad_()
    assert torch.autograd.gradcheck(lambda x: softmax(x, batch), x, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: softmax(x, batch), x, fast_mode=True)
    assert_set_function(lambda x, batch, size: softmax(x, batch, size=size), 2, level="element")


def test_softmax_keeps_small_weights_and_gives_a_lone_element_exactly_1():
    weights = softmax(T([0.0, -80, -torch.inf, 7]), T([0, 0, 0, 1]))
    assert weights[[0, 2, 3]].tolist() == [1, 0, 1]
    assert weights[1].log().item() == pytest.approx(-80)


@pytest.mark.parametrize("name", ["std", "logsumexp", "softmax"])
def test_a_set_that_threads_share(name, monkeypatch):
    monkeypatch.setattr("pyg_sets.ops.cpu.buffers.shares", lambda work: 3)
    sizes = (2, 30_000, 5)
    x, batch = random_sets(sizes, 35, dtype=torch.float64)
    parts = x.requires_grad_().split(sizes)
    if name == "softmax":
        out, expected = softmax(x, batch), torch.cat([part.softmax(0) for part in parts])
    else:
        rows = [part.std(0, False) if name == "std" else part.logsumexp(0) for part in parts]
        out, expected = pool(x, batch, name), torch.stack(rows)
    grad = torch.randn_like(out)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (out, expected)))


def test_broadcast():
    x = T([[1.0], [2.0], [3.0]], requires_grad=True)
    assert broadcast(x, ptr=T([0, 1, 1, 3])).tolist() == [[1], [3], [3]]
    broadcast(x, T([1, 0, 1])).sum().backward()
    assert x.grad.tolist() == [[1], [2], [0]]
    with pytest.raises(ValueError, match="between 0 and 2"):
        broadcast(x, T([3]))


def test_bad_options_are_named():
    with pytest.raises(ValueError, match=r"one of sum, mean.*got 'median'"):
        pool(torch.zeros(2), reduce="median")
    with pytest.raises(ValueError, match="only max and min have winners"):
        pool(torch.zeros(2), reduce="sum", return_winners=True)
