import torch
from torch import nn
from torch_geometric.data import Data

import pyg_sets
from pyg_sets.data import SetLayout
from pyg_sets.testing import random_sets

SIZES = (150, 0, 1, 37)
MODELS = [(name, level) for name in pyg_sets.list_models() for level in ("set", "element")]


def _narrow(widths):
    return (
        [*map(_narrow, widths)] if isinstance(widths, list) else min(widths, 8 + widths // 256 * 4)
    )


def small_model(name, inputs=5, outputs=4, **options):
    """A registered model with narrow layers, moved off its start."""
    with torch.device("meta"):
        known = pyg_sets.create_model(name, inputs, outputs).options
    widths = {
        key: _narrow(value)
        for key, value in known.items()
        if key == "width" or (key.endswith("_channels") and isinstance(value, list))
    }
    widths |= {"head_channels": [12]} if "head_channels" in known else {}
    model = trained(pyg_sets.create_model(name, inputs, outputs, **widths | options))
    # With statistics that do not suit its inputs, a narrow layer may be shut for all of them.
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)]
    for norm in norms:
        norm.momentum = 0.9
    x, batch = random_sets((60, 9, 2, 30, 5), inputs, seed=9, dtype=torch.float64)
    condition = randn(5, model.condition_channels) if model.condition_channels else None
    with torch.no_grad():
        model.train().compute(x, SetLayout.of(x, batch), condition)
    for norm in norms:
        norm.momentum = 0.1
    return model.eval()


def trained(module):
    """In float64 and eval mode, with no zeros and identities left to hide a mistake."""
    with torch.no_grad():
        for parameter in module.double().parameters():
            gain = 2 if parameter.dim() > 1 else 1  # Or the signal fades in a deep network.
            parameter.mul_(gain).add_(0.05 * torch.randn_like(parameter))
        for name, buffer in module.named_buffers():
            if "running" in name:
                buffer.add_(0.2 * torch.rand_like(buffer))
    return module.eval()


def mlp(inputs=5, outputs=4):
    layers = [nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, outputs)]
    return trained(nn.Sequential(*layers))


def clouds(channels, seed=0, tied=False):
    return random_sets(SIZES, channels, seed=seed, tied=tied, dtype=torch.float64)[0]


def as_data(x, **more):
    batch = torch.repeat_interleave(torch.tensor(SIZES))
    return Data(pos=x[:, :3], x=x[:, 3:] if x.size(1) > 3 else None, batch=batch, **more)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def assert_equal(actual, expected):
    """To float64's rounding."""
    scale = float(expected.detach().abs().max())
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-11 * scale)


def assert_new_blocks_learn(model, loss):
    """Each new block of rows or columns has a gradient within three steps."""
    blocks, parameters = pyg_sets.grow.growth_of(model).blocks, dict(model.named_parameters())
    waiting = {
        (name, dim)
        for name in blocks.keys() & parameters.keys()
        for dim, places in enumerate(blocks[name])
        if places
    }
    assert waiting
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        loss().backward()
        for name, dim in list(waiting):
            places = torch.tensor(blocks[name][dim])
            if parameters[name].grad.index_select(dim, places).abs().max() > 1e-13:
                waiting.remove((name, dim))
        if not waiting:
            return
        optimizer.step()
    raise AssertionError(f"no gradient reaches {sorted(waiting)}")
