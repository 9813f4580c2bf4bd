import pytest
import torch

from pyg_sets import ops
from pyg_sets.data import SetLayout
from pyg_sets.ops import residual, weighted
from pyg_sets.ops.cpu import buffers, gated
from pyg_sets.ops.cpu import weighted as kernels


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def assert_same(actual, expected, inputs):
    grad = torch.randn_like(expected)
    found = ([out, *torch.autograd.grad(out, inputs, grad)] for out in (actual, expected))
    torch.testing.assert_close(*found, rtol=1e-10, atol=1e-10)


@pytest.fixture
def sets():
    batch = SetLayout.from_sizes([3, 0, 150, 1]).batch[torch.randperm(154)]
    return SetLayout.of(batch, batch, size=5)


@pytest.mark.parametrize("shape", [(1,), (2, 37), (2, 3, 4)])
def test_weighted_sum(sets, shape):
    x, weights = random(154, *shape), random(154, *shape[:-1])
    expected = x.new_zeros(5, *shape).index_add(0, sets.batch, x * weights[..., None])
    assert_same(ops.weighted_sum(x, weights, sets), expected, [x, weights])


def test_threads_share_one_long_set(monkeypatch):
    monkeypatch.setattr(buffers, "shares", lambda work: 3)
    x, weights = random(20_000, 60), random(20_000)
    assert_same(ops.weighted_sum(x, weights), (weights @ x)[None], [x, weights])


def test_weights_must_fit():
    with pytest.raises(ValueError, match=r"\[3, 2\] and \[3, 1\]"):
        ops.weighted_sum(torch.ones(3, 2), torch.ones(3, 1))


def test_set_scores(sets):
    keys, queries = random(154, 2, 37), random(5, 2, 37)
    expected = (keys * queries[sets.batch]).sum(2)
    assert_same(weighted.set_scores(keys, queries, sets), expected, [keys, queries])


@pytest.mark.parametrize("scale", [1, 1000])
def test_gated_scores(scale):
    z, query = random(300, 74), random(3, 37)
    a, b = (scale * z).chunk(2, dim=1)
    expected = (a.tanh() * b.sigmoid()) @ query.T
    single = weighted.gated_scores(scale * z.float(), query.float())
    torch.testing.assert_close(single, expected.float(), rtol=0, atol=1e-5)
    assert_same(weighted.gated_scores(scale * z, query), expected, [z, query])


@pytest.mark.parametrize("column", [0, 73])
def test_gated_scores_show_nan_in_its_row_only(column):
    z = torch.randn(300, 74)
    z[5, column] = torch.nan
    assert weighted.gated_scores(z, torch.ones(1, 37)).isnan().nonzero().tolist() == [[5, 0]]


def test_large_residuals(monkeypatch):
    monkeypatch.setattr(residual, "_LARGE", 0)
    x, z = random(4, 3), random(4, 3)
    assert_same(residual.add_residual(x, z.relu()), x + z.relu(), [x, z])
    with torch.no_grad():
        assert torch.equal(residual.add_residual(x, z.relu()), x + z.relu())


def test_opcheck(sets):
    x, weights, table = torch.randn(154, 2, 3), torch.randn(154, 2), torch.randn(5, 2, 3)
    for operator, *arguments in [
        (kernels.weighted_sum, x, weights, sets.ptr, sets.order),
        (kernels.set_dots, x, table, sets.batch),
        (kernels.weighted_rows, weights, table, sets.batch),
        (gated.gated_scores, x.flatten(1), table[0]),
        (gated.gated_scores_gradients, x.flatten(1), table[0], weights),
    ]:
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
