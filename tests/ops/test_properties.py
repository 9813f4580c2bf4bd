"""Every operation against a loop over sets, on seeded batches of random sizes, widths and order."""

import numpy as np
import pytest
import torch

from pyg_sets import ops
from pyg_sets.data import from_list, from_padded, to_list, to_padded
from pyg_sets.ops import geometry
from tests.ops.geometry import twins

SEEDS = range(12)
# Around the widths of vectors and tiles.
COUNTS = [1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129]


def draw_sizes(random, count):
    sizes = random.choice([0, 0, *COUNTS], count)
    sizes[random.integers(count)] = random.choice(COUNTS)
    return np.full(count, sizes.max()) if random.random() < 0.2 else sizes


def cases(x, batch, size, random):
    """Each operation's name, level and result, and its plain form on one set that is not empty."""
    width, heads = x.size(1), int(random.integers(1, 4))
    weight = torch.randn(int(random.choice(COUNTS)), width) / width**0.5
    matrices, scores = torch.randn(size, width, 5) / width**0.5, x[:, 0]

    def split(rows):
        return torch.stack([rows.roll(head, 1) for head in range(heads)], 1)

    def attention(rows, _):
        query = split(rows).transpose(0, 1)
        weights = (query @ query.sin().mT / width**0.5).softmax(-1)
        return (weights @ query.cos()).transpose(0, 1)

    pools = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
    for name, plain in (pools | {"logsumexp": torch.logsumexp}).items():
        yield name, "set", ops.pool(x, batch, name, size=size), lambda s, _, f=plain: f(s, 0)
    summed = ops.weighted_sum(x, scores, batch, size=size)
    yield "weighted_sum", "set", summed, lambda s, _: s[:, 0] @ s
    pooled = ops.linear_max(x, weight, None, batch, size=size)
    yield "linear_max", "set", pooled, lambda s, _: (s @ weight.T).amax(0)
    mapped = ops.linear(x, weight, act=torch.nn.ReLU())
    yield "linear", "element", mapped, lambda s, _: (s @ weight.T).relu()
    yield "softmax", "element", ops.softmax(x, batch, size=size), lambda s, _: s.softmax(0)
    centred = x - ops.broadcast(ops.pool(x, batch, "mean", size=size), batch)
    yield "broadcast", "element", centred, lambda s, _: s - s.mean(0)
    yield "set_matmul", "element", ops.set_matmul(x, matrices, batch), lambda s, i: s @ matrices[i]
    query = split(x)
    yield "attend", "element", ops.attend(query, query.sin(), query.cos(), batch), attention


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients(seed, backend, monkeypatch):
    monkeypatch.setattr("pyg_sets.ops.attention._FEWEST_PRODUCTS", 0)
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    sizes = draw_sizes(random, random.integers(1, 7))
    batch = torch.repeat_interleave(torch.from_numpy(sizes))
    batch = batch[torch.randperm(len(batch))] if seed % 2 else batch
    x = torch.randn(len(batch), int(random.choice(COUNTS)), requires_grad=True)
    for name, level, found, plain in cases(x, batch, len(sizes), random):
        expected = torch.zeros_like(found)
        for i in np.flatnonzero(sizes):
            expected[i if level == "set" else batch == i] = plain(x[batch == i], i)
        slope = torch.randn_like(found)
        results = (
            (out, *torch.autograd.grad(out, x, slope, retain_graph=True))
            for out in (found, expected)
        )
        torch.testing.assert_close(
            *results, rtol=1e-4, atol=2e-4, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_searches(seed):
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    count, dim, k = random.integers(1, 5), int(random.integers(1, 6)), int(random.choice(COUNTS))
    kind = random.choice(list(twins.KINDS))
    pos, sets = twins.cloud(kind, draw_sizes(random, count).tolist(), dim)
    centres, centre_sets = twins.cloud(kind, draw_sizes(random, count).tolist(), dim)
    for name, arguments in {
        "canonical_order": (pos, sets),
        "farthest_points": (pos, sets, geometry.sample_sizes(sets, random.uniform(0.05, 1))),
        "ball_neighbours": (pos, centres, sets, centre_sets, random.uniform(0, 1), k),
        "nearest_neighbours": (pos, centres, sets, centre_sets, k),
    }.items():
        found, expected = (getattr(module, name)(*arguments) for module in (geometry, twins))
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_lists_and_padding_come_back(seed):
    random = np.random.default_rng(seed)
    sets = [torch.randn(size, 3) for size in draw_sizes(random, random.integers(1, 7))]
    padded, mask = to_padded(from_list(sets), fill=torch.nan)
    torch.testing.assert_close(to_list(from_padded(padded, mask=mask)), sets, rtol=0, atol=0)
