import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

from pyg_sets.data import element_features, from_list, from_padded, to_list, to_padded
from pyg_sets.ops import pool

T = torch.tensor


def test_lists_go_there_and_back():
    sets = [torch.randn(3, 2), torch.zeros(0, 2), torch.zeros(1, 2), torch.zeros(0, 2)]
    torch.testing.assert_close(to_list(from_list(sets)), sets)
    padded, mask = to_padded(from_list(sets))
    assert padded.shape == (4, 3, 2)
    torch.testing.assert_close(to_list(from_padded(padded, mask=mask)), sets)
    torch.testing.assert_close(to_list(from_padded(padded, lengths=[3, 0, 1, 0])), sets)


def test_a_made_batch_acts_like_pygs_own():
    """`make_batch` fills in private records of `Batch`: this fails if they move."""
    sets = [torch.randn(3, 2), torch.randn(1, 2), torch.randn(2, 2)]
    ours = from_list(sets, y=[5, 6, 7], key="pos")
    theirs = Batch.from_data_list([Data(pos=s, y=T([5 + i])) for i, s in enumerate(sets)])
    assert len(ours) == ours.num_graphs == 3
    torch.testing.assert_close(ours.to_dict(), theirs.to_dict())
    for a, b in zip(ours.clone().to_data_list(), theirs.to_data_list(), strict=True):
        torch.testing.assert_close(a.to_dict(), b.to_dict())


def test_arrays_of_any_layout_and_plain_lists():
    frozen = np.arange(6.0).reshape(3, 2)
    frozen.flags.writeable = False
    data = from_list([frozen[::-1], frozen.astype(">f8"), [], [[7.0, 8.0]]])
    assert data.x.dtype == torch.float64
    assert data.x[:, 0].tolist() == [4, 2, 0, 0, 2, 4, 7]
    assert data.ptr.tolist() == [0, 3, 6, 6, 7]
    assert from_list([[1.0, 2.0], [3.0]]).x.shape == (3, 1)


def test_padding_never_wins_a_maximum_and_zeros_are_elements():
    data = from_padded(T([[-3.0, -2.0, 0.0], [0.0, 0.0, 9.0]]), mask=[[1, 1, 0], [1, 1, 0]])
    assert pool(data.x, data.batch).tolist() == [[-2], [0]]
    assert data.ptr.tolist() == [0, 2, 4]


def test_padding_an_unsorted_batch():
    assert to_padded(T([10, 20, 30, 40]), T([1, 1, 0, 0]))[0].tolist() == [[30, 40], [10, 20]]


def test_gradients_pass_through_padding():
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)

    def there_and_back(x):
        padded, mask = to_padded(x, T([1, 0, 1]))
        return from_padded(padded, mask=mask).x

    assert torch.autograd.gradcheck(there_and_back, x)


def test_features_come_in_a_fixed_order():
    data = Data(x=T([3.0]), normal=T([[2.0]]), pos=T([[1.0]]))
    assert element_features(data).tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_list([]), "at least one set"),
        (lambda: from_list([torch.zeros(2, 3), torch.zeros(2, 4)]), r"\[2, 3\] and \[2, 4\]"),
        (lambda: from_list([torch.zeros(2, 3)], y=[0, 1, 2]), "y has 3 rows"),
        (lambda: from_padded(torch.zeros(2, 3, 1), lengths=[1, 4]), r"at most 3, got \[1, 4\]"),
        (lambda: from_padded(torch.zeros(2, 3, 1), lengths=[1, -1]), "negative"),
        (lambda: from_padded(torch.zeros(1, 2, 1), mask=[[0, -torch.inf]]), "true or 1"),
        (lambda: from_padded(torch.zeros(1, 2, 1), mask=[1, 1]), r"shape \[1, 2\]"),
        (lambda: element_features(Data(y=T([1]))), "needs pos, normal or x"),
        (lambda: element_features(Data(pos=torch.zeros(2, 3), x=torch.zeros(3, 1))), "same elem"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
