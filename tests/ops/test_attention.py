import numpy as np
import pytest
import torch

from pyg_sets import ops
from pyg_sets.data import SetLayout
from pyg_sets.ops import attention, padded_attention
from pyg_sets.ops.backend import portable
from pyg_sets.ops.cpu import attention as kernels
from pyg_sets.ops.cpu import buffers

SIZES = {
    "ragged": ([3, 0, 70, 1, 9, 300, 5, 0], [5, 4, 129, 1, 0, 64, 7, 0]),
    "equal": ([40] * 3, [16] * 3),
    "one": ([290], [75]),
    "no keys": ([2, 3], [0, 0]),
    "no queries": ([0, 0], [2, 3]),
    "never both": ([2, 0], [0, 3]),
    "no sets": ([], []),
}


@pytest.fixture(autouse=True)
def small_inputs_take_the_kernels(monkeypatch):
    monkeypatch.setattr(attention, "_FEWEST_PRODUCTS", 0)


@pytest.fixture(params=["kernels", "portable"])
def backend(request):
    with portable(request.param == "portable"):
        yield


def loop(q, k, v, batch, key_batch, scale):
    out = 0 * (q + k[:0].sum(0) + v[:0].sum(0))
    for index in batch.unique():
        own, keys = batch == index, key_batch == index
        weights = (scale * torch.einsum("ihd,jhd->hij", q[own], k[keys])).softmax(2)
        out[own] = torch.einsum("hij,jhd->ihd", weights, v[keys])
    return out


def shuffled(sizes):
    return SetLayout.from_sizes(sizes).batch[torch.randperm(sum(sizes))]


def assert_matches_loop(sizes, heads, width, shared=False, dtype=torch.float64, tolerance=1e-11):
    batch, key_batch = map(shuffled, sizes)
    q, k, v = (
        torch.randn(len(rows), heads, width, dtype=dtype, requires_grad=True)
        for rows in (batch, key_batch, key_batch)
    )
    v, grad = k if shared else v, torch.randn_like(q)
    actual, expected = (
        [out, *torch.autograd.grad(out, [q, k, v], grad)]
        for out in (
            ops.attend(q, k, v, batch, key_batch, scale=0.4),
            loop(q, k, v, batch, key_batch, 0.4),
        )
    )
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("sizes", SIZES)
def test_matches_a_loop(backend, sizes, shared):
    assert_matches_loop(SIZES[sizes], 2, 5, shared)


@pytest.mark.parametrize("width", [1, 8, 16, 33, 64, 130])
def test_any_width_in_float32(backend, width):
    assert_matches_loop(SIZES["ragged"], 3, width, dtype=torch.float32, tolerance=1e-4)


@pytest.mark.parametrize("parts", [2, 7, 40])
@pytest.mark.parametrize("sizes", SIZES)
def test_threads_may_share_a_set(monkeypatch, sizes, parts):
    monkeypatch.setattr(buffers, "shares", lambda work: parts)
    assert_matches_loop(SIZES[sizes], 2, 5, shared=parts == 7)


def test_hand_worked_case(backend):
    q, v = torch.ones(1, 1, 1), torch.tensor([4.0, 8.0]).view(2, 1, 1)
    k = torch.tensor([3.0, 1.0]).log().view(2, 1, 1)
    assert ops.attend(q, k, v).item() == pytest.approx(0.75 * 4 + 0.25 * 8)


def test_huge_scores_pick_the_best_key(backend):
    k = torch.randn(200, 1, 1) * 1e15
    v = torch.randn(200, 1, 1)
    out = ops.attend(torch.tensor([1e15, -1e15]).view(2, 1, 1), k, v)
    torch.testing.assert_close(out, v[[int(k.argmax()), int(k.argmin())]])


@pytest.mark.parametrize("spoiled", range(3))
def test_nan_stays_in_its_set_also_in_gradients(backend, spoiled):
    batch = SetLayout.from_sizes([7, 70, 5, 6, 65]).batch
    tensors = torch.randn(3, len(batch), 2, 4)
    tensors[spoiled, 7 + 69] = torch.nan
    out = ops.attend(*tensors.requires_grad_(), batch)
    out.sum().backward()
    assert out[7 + 69].isnan().all()
    assert out[batch != 1].isfinite().all() and tensors.grad[:, batch != 1].isfinite().all()


def test_half_precision_sums_in_float32():
    zeros, values = torch.zeros(1024, 1, 2).half(), torch.full((1024, 1, 2), 100.0).half()
    assert torch.equal(ops.attend(zeros, zeros, values), values)


def test_second_derivatives_raise():
    x = torch.randn(4, 1, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(ops.attend(x, x, x).sum(), x, create_graph=True)


def test_groups_pad_to_less_than_double(monkeypatch):
    sizes = np.random.default_rng(0).integers(1, 2000, 50).tolist() + [2] * 500
    sets = SetLayout.from_sizes(sizes)
    groups, query_rows, key_rows, _ = padded_attention._plan(sets, sets)
    assert len(groups) <= 12 and len(query_rows) == len(key_rows) < 2 * sum(sizes)
    monkeypatch.setattr(padded_attention, "MOST_SETS", 2)
    with portable():
        assert_matches_loop(SIZES["equal"], 2, 5)


def test_other_devices_are_never_read():
    # Reading a meta tensor raises, and so does mixing it with one on the CPU.
    sets = SetLayout.from_sizes([3, 0, 70, 4], "meta")
    x = torch.empty(77, 2, 5, device="meta", requires_grad=True)
    ops.attend(x, x, x, sets).sum().backward()
    assert x.grad.shape == x.shape


def test_bad_arguments():
    x = torch.zeros(3, 2, 4)
    with pytest.raises(ValueError, match=r"\[3, 2, 3\]"):
        ops.attend(x, x, x[..., :3])
    with pytest.raises(ValueError, match="batch of their own"):
        ops.attend(x, x[:2], x[:2], torch.tensor([0, 0, 1]))
    with pytest.raises(ValueError, match="layout has 1 sets"):
        ops.attend(x, x, x, SetLayout.equal(3, 1), SetLayout.equal(1, 3))
    with pytest.raises(TypeError, match="floating-point"):
        ops.attend(*[x.long()] * 3)


@pytest.mark.parametrize("shared", [False, True])
def test_opcheck(shared):
    q, k, v = torch.randn(3, 9, 2, 4)
    arguments = q, k, None if shared else v, torch.tensor([0, 2, 9]), torch.tensor([0, 5, 9]), 0.5
    checks = {"test_utils": ("test_schema", "test_faketensor")}
    torch.library.opcheck(kernels.attention, arguments, **checks)
    arguments = *arguments, *kernels.attention(*arguments), q
    torch.library.opcheck(kernels.attention_gradients, arguments, **checks)
