import pytest
import torch
from torch_geometric.data import Batch, Data

from pyg_sets.data import SetLayout, make_batch
from pyg_sets.transforms import (
    Augment,
    Jitter,
    Normalize,
    RandomPoints,
    RandomRotate,
    RandomScale,
    RandomShift,
    SampleMesh,
)

RANDOM = [
    RandomPoints(4),
    RandomScale(),
    RandomShift(),
    RandomRotate(),
    RandomRotate(axis=None),
    Jitter(),
    Augment(4, rotate=30, jitter=0.01),
]


def clouds(sizes=(9, 0, 2, 30), device="cpu"):
    sets = SetLayout.from_sizes(sizes, device)
    pos = torch.randn(sets.num_elements, 3, device=device)
    rows = torch.arange(len(pos), device=device)
    condition = torch.eye(len(sizes), device=device)
    return make_batch(sets, pos=pos, normal=pos, x=2 * pos, y=rows, condition=condition)


def square(width=1.0):
    """Two triangles, of which the second has three times the area."""
    pos = torch.tensor([[0, 0, 0], [1, 0, 0], [0, 1, 0], [2, 2, 0]]) * width
    return Data(pos=pos, face=torch.tensor([[0, 1, 2], [1, 3, 2]]).T)


@pytest.mark.parametrize("transform", RANDOM, ids=repr)
@pytest.mark.parametrize("sizes", [(9, 0, 2, 30), (8, 8), (7,)])
def test_follows_the_seed_and_leaves_its_input_alone(transform, sizes):
    batch = clouds(sizes)
    before, results = batch.clone(), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(transform(batch))
    assert torch.equal(results[0].pos, results[1].pos)
    assert not torch.equal(results[0].pos, results[2].pos)
    assert all(torch.equal(batch[key], value) for key, value in before)
    assert torch.equal(results[0].condition, batch.condition) and results[0].num_graphs == len(
        sizes
    )
    assert not isinstance(transform(batch[0]), Batch)


@pytest.mark.parametrize("transform", [*RANDOM, Normalize()], ids=repr)
@pytest.mark.parametrize("sizes", [(9, 0, 2, 30), (8, 8)])
def test_never_reads_the_device(transform, sizes):
    result = transform(clouds(sizes, "meta"))
    assert all(value.is_meta for _, value in result)
    assert SetLayout.from_data(result, result.pos).num_sets == len(sizes)


@pytest.mark.parametrize("transform", RANDOM, ids=repr)
def test_each_set_gets_its_own_draw(transform):
    item = Data(pos=torch.randn(30, 3))
    first, second = transform(Batch.from_data_list([item, item])).to_data_list()
    assert not torch.equal(first.pos, second.pos)


@pytest.mark.parametrize("sizes", [(9, 0, 2, 30), (8, 8)])
def test_random_points_are_distinct_fair_and_keep_their_rows(sizes):
    batch = clouds(sizes)
    result = RandomPoints(4)(batch)
    assert result.ptr.diff().tolist() == [min(size, 4) for size in sizes]
    assert len(result.y.unique()) == len(result.y)
    for key in ("pos", "normal", "x", "batch"):
        assert torch.equal(result[key], batch[key][result.y])
    counts = torch.cat([RandomPoints(4)(batch).y for _ in range(300)]).bincount() / 300
    expected = (4 / torch.tensor(sizes)).clamp(max=1)[batch.batch]
    torch.testing.assert_close(counts, expected, atol=0.11, rtol=0)


def test_all_of_a_hundred_points():
    assert len(RandomPoints(100)(Data(pos=torch.randn(100, 3))).pos.unique(dim=0)) == 100


def test_random_points_of_an_unsorted_batch():
    owner = torch.tensor([1, 0, 1, 0, 1, 0])
    result = RandomPoints(2)(Data(x=owner[:, None].float(), batch=owner, name="kept"))
    assert result.x.flatten().tolist() == result.batch.tolist() == [0, 0, 1, 1]
    assert result.name == "kept"


def test_set_labels_stay_when_there_are_as_many_sets_as_elements():
    batch = make_batch(SetLayout.from_sizes([3, 0, 0]), x=torch.ones(3, 1), y=torch.arange(3))
    assert RandomPoints(1)(batch).y.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "transform", [RandomScale(0.2, 5), RandomRotate(), RandomRotate(axis=None)]
)
def test_normals_stay_perpendicular(transform):
    normal = torch.nn.functional.normalize(torch.randn(1, 3)).expand(20, 3)
    result = transform(Data(pos=torch.linalg.cross(normal, torch.randn(20, 3)), normal=normal))
    assert (result.pos * result.normal).sum(1).abs().max() < 1e-5
    torch.testing.assert_close(result.normal.norm(dim=1), torch.ones(20))


@pytest.mark.parametrize("axis", [0, 1, 2, None])
def test_rotations_are_proper_and_keep_their_axis(axis):
    batch = make_batch(SetLayout.equal(2000, 3), pos=torch.eye(3).repeat(2000, 1))
    with torch.autocast("cpu"):
        matrices = RandomRotate(axis=axis)(batch).pos.view(-1, 3, 3)
    torch.testing.assert_close(matrices @ matrices.mT, torch.eye(3).expand_as(matrices))
    assert (matrices.det() > 0).all()
    mean = torch.diag(torch.tensor([float(i == axis) for i in range(3)]))
    torch.testing.assert_close(matrices.mean(0), mean, atol=0.06, rtol=0)


def test_ranges():
    ones = make_batch(SetLayout.equal(500, 1), pos=torch.ones(500, 2))
    for transform, low, high in [
        (RandomScale(0.5, 2), 0.5, 2),
        (RandomShift(0.25), 0.75, 1.25),
        (Jitter(1, 0.5), 0.5, 1.5),
        (RandomRotate(45), 0, 2**0.5),
    ]:
        assert list(transform(ones).pos.aminmax()) == pytest.approx([low, high], abs=0.02)


def test_augment_leaves_bags_alone():
    bag = Data(x=torch.randn(5, 2))
    assert torch.equal(Augment()(bag).x, bag.x) and len(Augment(3)(bag).x) == 3


def test_normalize():
    pos = torch.randn(50, 3, dtype=torch.float64)
    centred = pos - pos.mean(0)
    expected = centred / centred.norm(dim=1).max()
    same = torch.full((7, 3), 0.1, dtype=torch.float64)
    parts = [pos * 0.1 + 5.6e6, same, pos * 1e11, same[:1], pos * torch.nan]
    results = Normalize()(Batch.from_data_list([Data(pos=part) for part in parts]))
    for i in (0, 2):
        torch.testing.assert_close(results[i].pos, expected)
    assert not results[1].pos.any() and not results[3].pos.any() and results[4].pos.isnan().all()
    torch.testing.assert_close(Normalize()(Data(pos=pos.float() * 1e30)).pos, expected.float())


def test_meshes_are_sampled_by_area_and_their_attributes_follow():
    mesh = square()
    mesh.x, mesh.y = mesh.pos[:, :2] * 3, torch.tensor([10, 11, 12, 13])
    points = SampleMesh(4000, normals=True)(mesh)
    assert "face" not in points and points.normal.unique(dim=0).tolist() == [[0, 0, 1]]
    assert (points.pos.sum(1) < 1).float().mean() == pytest.approx(0.25, abs=0.03)
    assert points.pos.mean(0).tolist() == pytest.approx([5 / 6, 5 / 6, 0], abs=0.03)
    torch.testing.assert_close(points.x, points.pos[:, :2] * 3)
    assert set(points.y[points.pos.sum(1) < 0.4].tolist()) == {10}


def test_a_batch_of_meshes():
    meshes = [square(1e-6), square(1e6)]
    for i, mesh in enumerate(meshes):
        mesh.y = torch.tensor([i])
    small, large = SampleMesh(200)(Batch.from_data_list(meshes)).to_data_list()
    assert small.pos.max() <= 2e-6 and large.pos.sum(1).min() > 1 and large.y.tolist() == [1]


def test_bad_input():
    with pytest.raises(ValueError, match="no face"):
        SampleMesh()(Data(pos=torch.randn(3, 3)))
    with pytest.raises(ValueError, match="needs some area"):
        SampleMesh()(square(0.0))
    with pytest.raises(ValueError, match="needs pos"):
        RandomScale()(Data(x=torch.ones(2, 3)))
    with pytest.raises(ValueError, match="2 or 3 dimensions"):
        RandomRotate()(Data(pos=torch.ones(2, 4)))
    with pytest.raises(ValueError, match="at least 1"):
        RandomPoints(0)
