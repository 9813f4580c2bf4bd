"""Whole point-cloud models: a training step and inference."""

from dataclasses import replace
from functools import partial

import torch
from torch_geometric.data import Batch, Data

from benchmarks import peers, steps
from benchmarks.harness import Case, Inputs, close
from pyg_sets import create_model
from pyg_sets.data import SetLayout, from_padded
from pyg_sets.models import HierarchicalModel
from pyg_sets.ops.geometry import canonical_order

POINTNET = {"dense": peers.DensePointNet, "Conv1d": partial(peers.DensePointNet, conv=True)}
HIERARCHY = {"dense": peers.Hierarchy, "PyG": partial(peers.Hierarchy, scale=peers.PyGScale)}
PEERS = {
    "pointnet_vanilla": POINTNET,
    "pointnet": POINTNET,
    "pointnet2_lite": {"dense": peers.DenseLite},
    "pointnet2_ssg": HIERARCHY,
    "pointnet2_msg": HIERARCHY,
    "pointnext_s": HIERARCHY,
    "deep_sets": {"dense": peers.DenseDeepSets},
    "simple": {"dense": peers.DenseSimple},
}


def product_flops(model: torch.nn.Module, data: Batch, training: bool) -> float:
    """The operations in our matrix products, which torch's profiler records with their shapes."""
    model.train(training)
    with torch.profiler.profile(record_shapes=True, with_flops=True) as profile:
        out = model(data)
        if training:
            out.sum().backward()
    total = 0.0
    for event in profile.events():
        name, shapes = event.name.removeprefix("pyg_sets::"), event.input_shapes
        if name in ("affine", "affine_max", "add_affine"):
            total += 2 * shapes[0][0] * shapes[0][1] * shapes[2][0]
        elif name == "weight_gradient":
            total += 2 * shapes[0][0] * shapes[0][1] * shapes[2][1]
        elif name == "input_gradient":
            total += 2 * shapes[0][0] * shapes[0][1] * shapes[3][1]
        elif name == "moments":
            total += shapes[0][0] * shapes[0][1] ** 2
        elif "mm" in name:
            total += event.flops or 0
    return total


def in_canonical_order(pos: torch.Tensor) -> torch.Tensor:
    """Dense clouds, ordered so that a peer with our searches picks the points that we do."""
    rows = canonical_order(pos.flatten(0, 1), SetLayout.equal(*pos.shape[:2], pos.device))
    return pos.flatten(0, 1)[rows].view(pos.shape)


def model_case(name: str, training: bool, clouds: int, points: int, inputs: Inputs) -> Case:
    pos = in_canonical_order(inputs.clouds(clouds, points))
    # On a card the dense peers know their sizes without reading the device, and so does this.
    on_card = pos.is_cuda
    data = (
        from_padded(pos, key="pos") if on_card else Batch.from_data_list([Data(pos=p) for p in pos])
    )
    model = create_model(name, 3, 40).to(inputs.device)
    for _ in range(3 if clouds > 1 else 0):  # Running statistics that suit the data.
        with torch.no_grad():
            model(data)
    flops = 0 if on_card else product_flops(model, data, training)
    rivals = {key: build(model).to(inputs.device) for key, build in PEERS[name].items()}
    check = close
    if isinstance(model, HierarchicalModel):
        check = lambda *_: None  # noqa: E731
        for rival in rivals.values():
            rival.searches = peers.OurSearches
            with torch.no_grad():
                close(model.eval()(data), rival.eval()(pos))
            rival.searches = peers.Searches
    networks = {key: (rival, lambda module: module(pos)) for key, rival in rivals.items()}
    inputs = replace(inputs, compiled=inputs.compiled and clouds >= 32)
    make = steps.training if training else steps.inference
    return make(inputs, (model, lambda module: module(data)), networks, check=check, flops=flops)


CASES = {}
for name in PEERS:
    CASES[f"`{name}` training step"] = partial(model_case, name, True, 32, 1024)
    CASES[f"`{name}` inference"] = partial(model_case, name, False, 32, 1024)
    CASES[f"`{name}` inference, one cloud"] = partial(model_case, name, False, 1, 1024)
    CASES[f"`{name}` training step, 8 × 256"] = partial(model_case, name, True, 8, 256)
    if torch.cuda.is_available():
        CASES[f"`{name}` training step, 256 clouds"] = partial(model_case, name, True, 256, 1024)
        CASES[f"`{name}` inference, 256 clouds"] = partial(model_case, name, False, 256, 1024)
