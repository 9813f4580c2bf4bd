"""Every public layer and registered model, as the contract tests run them."""

from importlib import import_module
from pathlib import Path

import torch
from torch_geometric.data import Data

import pyg_sets
from pyg_sets.data import SetLayout
from tests.contract.case import CHANNELS, Case

SIZES = (150, 0, 1, 37, 2, 0)
# Narrower than the defaults, to save time: the code that runs is the same.
SMALL = {
    "head_channels": [16],
    "global_channels": [16, 40],
    "element_channels": [12, 12],
    "width": 8,
}


def call_model(model, x, batch, size):
    if isinstance(batch, SetLayout):
        return model.compute(x, batch)[0]
    return model(Data(pos=x[:, :3], x=x[:, 3:], batch=batch, ptr=torch.zeros(size + 1)))


def narrowed(widths):
    return [*map(narrowed, widths)] if isinstance(widths, list) else widths // 12


def model_case(name, level):
    def build():
        known = pyg_sets.create_model(name, CHANNELS, 4).options
        options = {key: value for key, value in SMALL.items() if key in known}
        if name.startswith("pointnet2"):
            options["local_channels"] = narrowed(known["local_channels"])
            options["decoder_channels"] = [[8]] * len(known["decoder_channels"])
        return pyg_sets.create_model(name, CHANNELS, 4, level=level, **options)

    return Case(build, level, call_model)


LAYERS = {
    name: case
    for path in sorted(Path(__file__).parent.glob("cases_*.py"))
    for name, case in import_module(f"tests.contract.{path.stem}").CASES.items()
}
MODELS = {
    f"{name}-{level}": model_case(name, level)
    for name in pyg_sets.list_models()
    for level in ("set", "element")
}
CASES = LAYERS | MODELS


def run(case, module, x, batch, size):
    """The output, and the gradients of a fixed mix of it for the input and each parameter."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    out = case.call(module, x, batch, size)
    mix = torch.arange(out.numel(), device=out.device).double().view(out.shape).cos().to(out)
    inputs = [x, *module.parameters()]
    return [out, *torch.autograd.grad((out * mix).sum(), inputs, materialize_grads=True)]
