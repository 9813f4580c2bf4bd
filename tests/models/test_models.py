import json

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

from pyg_sets import create_model, list_models
from pyg_sets.data import from_list
from pyg_sets.models import PointNet2, Simple, model_class

PUBLISHED = {
    "deep_sets": 208_680,
    "pointnet_vanilla": 819_624,
    "pointnet": 3_480_049,
    "pointnet2_ssg": 1_475_688,
    "pointnet2_msg": 1_747_368,
    "pointnext_s": 1_373_512,
}


def clouds(*sizes, channels=3):
    return from_list([torch.rand(size, channels) - 0.5 for size in sizes], key="pos")


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameter_counts(name):
    """All published counts but PointNeXt's include a bias before each batch norm."""
    model = create_model(name, 3, 40)
    idle = sum(m.num_features for m in model.modules() if isinstance(m, torch.nn.BatchNorm1d))
    idle *= name != "pointnext_s"
    assert sum(p.numel() for p in model.parameters()) + idle == PUBLISHED[name]


@pytest.mark.parametrize("name", list_models())
def test_config_rebuilds_the_model_from_json(name):
    model = create_model(name, 4, 3, condition_channels=2)
    twin = create_model(**json.loads(json.dumps(model.config)))
    twin.load_state_dict(model.state_dict())
    assert twin.config == model.config


def test_classes_record_their_options_too():
    config = PointNet2(3, 5, dropout=0.1).config
    assert (config["name"], config["dropout"], config["r"]) == (
        "pointnet2_ssg",
        0.1,
        [[0.2], [0.4]],
    )

    class Mine(Simple):
        pass

    with pytest.raises(ValueError, match="register_model"):
        _ = Mine(3, 2).config


@pytest.mark.parametrize("name", list_models())
def test_an_elements_output_depends_on_the_others_and_on_the_condition(name):
    model = create_model(name, 3, 4, level="element", condition_channels=2).eval()
    data = clouds(30, 8)
    data.condition = torch.zeros(2, 2)
    before = model(data)
    assert before.shape == (38, 4)
    data.pos[0] += 0.7
    moved = model(data)
    assert (moved - before)[1:30].abs().max() > 2e-5  # Rounding alone gives under 1e-6.
    torch.testing.assert_close(moved[30:], before[30:])
    data.condition[1] = 1
    assert (model(data) - moved)[30:].abs().max() > 1e-3


def test_only_pointnet_has_a_penalty_and_it_trains_the_tnet():
    model, data = create_model("pointnet", 3, 4), clouds(20, 30)
    assert model(data, return_penalty=True)[1] == 0
    bias = model.feature_tnet.head[-1].linear.bias
    with torch.no_grad():
        bias[0] = 1  # A = diag(2, 1, ...), so ‖I − AAᵀ‖² = 9.
    penalty = model(data, return_penalty=True)[1]
    assert penalty.item() == pytest.approx(0.009)
    assert torch.autograd.grad(penalty, bias)[0][0].item() == pytest.approx(0.024)
    assert create_model("simple", 3, 4)(data, return_penalty=True)[1] == 0


def test_reads_data_as_users_make_it():
    model = create_model("pointnet", 7, 2, condition_channels=2).eval()
    items = [
        Data(
            pos=torch.rand(n, 3), normal=torch.rand(n, 3), x=torch.rand(n), condition=torch.rand(2)
        )
        for n in (5, 9)
    ]
    together = model(Batch.from_data_list(items))
    torch.testing.assert_close(model(items[1]), together[1:])
    torch.testing.assert_close(model(items[1].clone().apply(torch.Tensor.double)), together[1:])


@pytest.mark.parametrize("name", [name for name in list_models() if model_class(name).geometric])
def test_geometric_models_need_pos_and_take_any_dimension(name):
    with pytest.raises(ValueError, match=r"needs data\.pos"):
        create_model(name, 3, 2)(Data(x=torch.rand(5, 3)))
    assert create_model(name, 2, 5, pos_channels=2)(clouds(9, 4, channels=2)).shape == (2, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: create_model("pointnet3", 3, 2), "unknown model 'pointnet3': choose from"),
        (lambda: create_model("simple", 3, 2, width=5), "no option 'width': it takes"),
        (lambda: create_model("simple", 0, 2), "in_channels must be a positive"),
        (lambda: create_model("simple", 3, 2, level="point"), "'set' or 'element'"),
        (lambda: create_model("pointnet", 2, 2), "pos_channels"),
        (lambda: create_model("simple", 4, 2)(clouds(3)), "takes 4 channels.*have 3"),
        (lambda: create_model("simple", 3, 2, condition_channels=1)(clouds(3)), "data.condition"),
        (lambda: create_model("simple", 3, 2)(torch.rand(4, 3)), "got Tensor"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_critical_points_alone_give_the_same_output():
    model, data = create_model("simple", 3, 2).eval(), clouds(2000)
    with torch.inference_mode():
        critical = model.critical_points(data)
    assert 0 < critical.sum() <= 256
    torch.testing.assert_close(model(Data(pos=data.pos[critical])), model(data))


def test_partitions_report_each_ball():
    model, data = create_model("pointnet2_msg", 3, 2).eval(), clouds(64, 16)
    found = model.partitions(data)
    assert [(p.level, p.r, len(p.centres)) for p in found][2:4] == [(0, 0.4, 40), (1, 0.2, 10)]
    for part in found:
        assert (
            (data.pos[part.neighbours] - data.pos[part.centres, None]).norm(dim=2) < part.r
        ).all()
        assert (data.batch[part.neighbours] == data.batch[part.centres, None]).all()


@pytest.mark.parametrize("name", ["pointnet2_ssg", "pointnext_s"])
def test_real_clouds_in_any_order(name, shared_data):
    files = sorted(shared_data.glob("ModelNet10_points/chair/test/*.npy"))[:2]
    sets = [torch.from_numpy(np.load(path)).float() for path in files]
    model = create_model(name, 3, 10).eval()
    with torch.no_grad():
        along_x = [pos[pos[:, 0].argsort()] for pos in sets]
        assert torch.equal(model(from_list(along_x, key="pos")), model(from_list(sets, key="pos")))


@pytest.mark.parametrize(
    ("options", "skips"),
    [({}, True), ({"element_channels": [8]}, False), ({"residual": False}, False)],
)
def test_context_has_skips_wherever_a_stage_can_hold_one(options, skips):
    stages = create_model("context", 3, 2, **options).network.stages
    assert [stage.skip is not None for stage in stages] == [skips] * 3
