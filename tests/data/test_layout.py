import pytest
import torch
from torch_geometric.data import Batch, Data

from pyg_sets.data import SetLayout, from_list

T = torch.tensor
X = torch.zeros(4, 2)


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({}, [4]),
        ({"batch": T([0, 0, 2, 2])}, [2, 0, 2]),
        ({"batch": T([1, 0, 1, 1], dtype=torch.int32), "size": 4}, [1, 3, 0, 0]),
        ({"ptr": T([0, 0, 4, 4])}, [0, 4, 0]),
        ({"batch": T([0, 1, 1, 1]), "ptr": T([0, 1, 4, 4])}, [1, 3, 0]),
    ],
)
def test_sizes(given, sizes):
    sets = SetLayout.of(X, **given)
    assert sets.sizes.tolist() == sets.host_sizes.tolist() == sizes
    assert (sets.min_size, sets.max_size) == (min(sizes), max(sizes))
    assert sets.batch.bincount(minlength=len(sizes)).tolist() == sizes


def test_sorting_is_stable_and_can_be_undone():
    sets = SetLayout.of(X, T([1, 0, 1, 0]))
    assert sets.sort(T([10, 20, 30, 40])).tolist() == [20, 40, 10, 30]
    assert sets.unsort(T([20, 40, 10, 30])).tolist() == [10, 20, 30, 40]
    assert sets.grouped().batch.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"batch": T([0, 0, 1])}, "batch has 3 entries but x has 4 rows"),
        ({"batch": T([0, -1, 0, 0])}, r"from -1 to 0: \[ 0, -1,  0,  0\]"),
        ({"batch": T([0, 0, 1, 2]), "size": 2}, "between 0 and 1, got values from 0 to 2"),
        ({"batch": T([0, 0, 0, 10**12])}, "to 1000000000000"),
        ({"batch": T([0.0, 0, 1, 1])}, "integers, got torch.float32"),
        ({"batch": T([True] * 4)}, "integers, got bool"),
        ({"batch": T([[0, 0, 1, 1]])}, r"one dimension, got shape \[1, 4\]"),
        ({"batch": [0, 0, 1, 1]}, "got list"),
        ({"ptr": T([0, 3, 2, 4])}, r"got \[0, 3, 2, 4\]"),
        ({"ptr": T([1, 4])}, r"rise from 0 to the 4 rows"),
        ({"ptr": T([0, 5])}, r"got \[0, 5\]"),
        ({"ptr": T([0, 4]), "size": 2}, "size is 2 but ptr describes 1"),
        ({"batch": T([0, 0, 1, 1]), "ptr": T([0, 1, 4])}, "different sets"),
        ({"size": 3}, "there is one set"),
        ({"batch": SetLayout.equal(1, 3)}, "3 elements but x has 4"),
    ],
)
def test_malformed_sets_are_named(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SetLayout.of(X, **given)


def test_a_batch_keeps_its_last_empty_set():
    data = Batch.from_data_list([Data(x=torch.zeros(n, 1)) for n in (2, 0)])
    assert SetLayout.from_data(data, data.x).sizes.tolist() == [2, 0]


def test_a_remembered_layout_is_dropped_when_rows_are():
    data = from_list([torch.zeros(2, 1), torch.zeros(2, 1)])
    assert SetLayout.from_data(data, data.x) is SetLayout.from_data(data, data.x)
    data.x, data.batch = data.x[:1], data.batch[:1]
    assert SetLayout.from_data(data, data.x).sizes.tolist() == [1, 0]


def test_a_batch_that_was_changed_in_place_is_read_again():
    data = from_list([torch.zeros(2, 1), torch.zeros(2, 1)])
    assert SetLayout.from_data(data, data.x) is data._layout
    data.batch[1] = 1
    assert SetLayout.from_data(data, data.x).host_sizes.tolist() == [1, 3]


def test_a_layout_trains_after_its_first_use_in_inference_mode():
    sets = SetLayout.from_sizes([2, 1])
    with torch.inference_mode():
        assert not sets.batch.is_inference()
