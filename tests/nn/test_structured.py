"""Sets of sets, and sets of several types."""

import pytest
import torch
from torch import nn
from torch_geometric.data import Batch, HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MeanAggregation

import pyg_sets
from pyg_sets.data import from_nested
from pyg_sets.nn import Relation, SetsOfSets, SharedMLP, TypeEncoder


def library():
    """Documents of paragraphs of sentences of words, with empty sets at every level and end."""
    documents = [[], [[2, 0], [], [3]], [[0]], [[1], [4, 2, 0], []], []]
    return [[[torch.randn(n, 3) if n else [] for n in part] for part in doc] for doc in documents]


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 0), (2, 0), (5, 1)])
def test_three_levels_batch_through_a_loader(batch_size, workers):
    words, pairs = SharedMLP([3, 4]), Relation(SharedMLP([8, 5]), reduce="sum", level="set")
    network, documents = SetsOfSets([words, MeanAggregation(), pairs]), library()

    def sentence(rows):
        return words(rows).amax(0) if len(rows) else torch.zeros(4)

    def paragraph(sentences):
        return sum(map(sentence, sentences), torch.zeros(4)) / max(len(sentences), 1)

    def document(paragraphs):
        rows = list(map(paragraph, paragraphs))
        return sum((pairs.pair_nn(torch.cat([a, b])) for a in rows for b in rows), torch.zeros(5))

    items = from_nested(documents, y=range(5), depth=3)
    batches = list(DataLoader(items, batch_size, num_workers=workers))
    out = torch.cat([network(data.x, data.set_sizes) for data in batches])
    torch.testing.assert_close(out, torch.stack(list(map(document, documents))))
    assert torch.cat([data.y for data in batches]).tolist() == [0, 1, 2, 3, 4]


def test_a_batch_comes_apart_again():
    items = from_nested(library(), depth=3)
    for before, after in zip(items, Batch.from_data_list(items).to_data_list(), strict=True):
        torch.testing.assert_close(after.to_dict(), before.to_dict())


def test_ids_stay_integers_beside_empty_items():
    items = from_nested([[], [[7, 8], [], [9]]])
    data = Batch.from_data_list(items)
    assert data.x.dtype == torch.int64 and data.x.tolist() == [[7], [8], [9]]
    assert [level.tolist() for level in data.set_sizes] == [[2, 0, 1], [0, 3]]


def test_bad_nesting():
    x, sizes = torch.zeros(5, 3), [torch.tensor([2, 0, 3]), torch.tensor([2, 1])]
    with pytest.raises(ValueError, match="innermost level comes first"):
        SetsOfSets([MeanAggregation()] * 2)(x, sizes[::-1])
    with pytest.raises(ValueError, match="expected 1 levels"):
        SetsOfSets([MeanAggregation()])(x, sizes)
    with pytest.raises(ValueError, match="5 elements but x has 4 rows"):
        SetsOfSets([MeanAggregation()] * 2)(x[:4], sizes)
    with pytest.raises(ValueError, match="end it with a pool"):
        SetsOfSets([Relation(SharedMLP([6, 4])), MeanAggregation()])(x, sizes)
    with pytest.raises(ValueError, match="expected 3 levels of sets"):
        from_nested([[1, 2]], depth=3)
    with pytest.raises(ValueError, match="each of 1 items"):
        from_nested([[[1, 2]]], y=[0, 1])


def basket(items, coupons):
    data = HeteroData()
    data["items"].pos, data["items"].x = torch.randn(items, 2), torch.randn(items, 3)
    data["coupon"].x = torch.randint(9, (coupons,))
    data.y, data.condition = torch.tensor([items]), torch.randn(1, 2)
    return data


@pytest.fixture
def encoder():
    return TypeEncoder({"items": nn.Linear(5, 4), "coupon": nn.Embedding(9, 4)})


def test_types_become_one_set_for_any_model(encoder):
    baskets = [basket(3, 2), basket(0, 1), basket(2, 0), basket(0, 0)]
    model = pyg_sets.create_model("relation", 4, 3, condition_channels=2)
    data = next(iter(DataLoader(baskets, batch_size=4)))
    mixed = encoder(data)
    assert mixed.ptr.tolist() == [0, 5, 6, 8, 8] and mixed.y.tolist() == [3, 0, 2, 0]
    assert torch.equal(mixed.x[mixed.element_type == 1], encoder.encoders[1](data["coupon"].x))
    torch.testing.assert_close(model(mixed), torch.cat([model(encoder(one)) for one in baskets]))
    model(mixed).sum().backward()
    assert all(parameter.grad.any() for parameter in encoder.parameters())


@pytest.mark.parametrize("position", [0, 1])
def test_a_set_that_omits_a_type_is_refused(encoder, position):
    baskets = [basket(1, 1), basket(1, 1), basket(1, 1)]
    del baskets[position]["coupon"]
    with pytest.raises(ValueError, match="no rows"):
        encoder(Batch.from_data_list(baskets))


def test_encoders_must_agree_on_the_width():
    encoder = TypeEncoder({"items": nn.Linear(5, 4), "coupon": nn.Embedding(9, 3)})
    with pytest.raises(ValueError, match="one width"):
        encoder(basket(1, 1))
