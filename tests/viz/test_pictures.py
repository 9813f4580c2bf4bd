import io

import numpy as np
import pytest
import torch
from matplotlib.patches import Circle
from matplotlib.text import Text
from torch_geometric.data import Batch, Data

import pyg_sets
from pyg_sets import viz
from pyg_sets.data import from_list
from pyg_sets.viz.drawing import project
from tests.training.samples import assert_same_weights, clouds, small_model

NAMES = [r"$\nonsense$", "_hidden", "$5 to $10"]


def drawn(figure):
    figure.savefig(io.BytesIO(), dpi=30)
    return figure


def test_names_are_drawn_as_written():
    batch = Batch.from_data_list(clouds(3))
    for figure in (
        viz.confusion_matrix(np.eye(3, dtype=int), NAMES),
        viz.clouds(batch, class_names=NAMES),
        viz.clouds(batch, titles=NAMES),
        viz.predicted_against_true(np.eye(3), np.eye(3), NAMES),
    ):
        texts = [text for text in drawn(figure).findobj(Text) if text.get_text() in NAMES]
        assert {text.get_text() for text in texts} == set(NAMES)
        assert not any(text.get_parse_math() for text in texts)


def test_curves_and_confusion_show_their_numbers():
    history = [{"epoch": i, "loss": 1 / i, "val_accuracy": i / 4} for i in (1, 2)]
    loss, score = viz.learning_curves(history).axes
    assert loss.lines[0].get_xydata().tolist() == [[1, 1], [2, 0.5]]
    assert score.lines[0].get_xydata().tolist() == [[1, 0.25], [2, 0.5]]
    ax = viz.confusion_matrix([[3, 1], [0, 0]]).axes[0]
    assert ax.images[0].get_array().tolist() == [[0.75, 0.25], [0, 0]]
    assert {text.get_position(): text.get_text() for text in ax.texts} == {(0, 0): "3", (1, 0): "1"}


@pytest.mark.parametrize("up_axis", [0, 1, 2])
def test_the_view_is_a_rotation_that_keeps_up_upright(up_axis):
    view = project(np.eye(3), up_axis)
    np.testing.assert_allclose(view @ view.T, np.eye(3), atol=1e-12)
    assert np.linalg.det(view) == pytest.approx(1)
    assert view[up_axis, 0] == 0 and view[up_axis, 1] > 0.9


@pytest.mark.parametrize("dimensions", [1, 2, 4])
def test_unsorted_empty_and_single_point_clouds(dimensions):
    data = Data(pos=torch.randn(4, dimensions), batch=torch.tensor([2, 0, 2, 2]))
    axes = drawn(viz.clouds(data, torch.tensor([0.5, torch.nan, 1, 2]))).axes[:3]
    assert [sum(len(c.get_offsets()) for c in ax.collections) for ax in axes] == [1, 0, 3]


def test_critical_points_are_red_and_the_model_is_untouched():
    model, cloud = small_model().train(), Data(pos=torch.randn(200, 3))
    colours = viz.critical_points(model, cloud).axes[0].collections[0].get_facecolors()
    assert (colours[:, 0] > 2 * colours[:, 2]).sum() == small_model().eval().critical_points(
        cloud
    ).sum()
    assert model.training
    assert_same_weights(model, small_model())


def test_attention_of_bags_and_of_clouds():
    model = pyg_sets.create_model("attention_mil", 3, 2).eval()
    sets = [torch.randn(5, 3), torch.randn(2, 3)]
    heights = [
        bar.get_height() for ax in viz.attention(model, from_list(sets)).axes for bar in ax.patches
    ]
    assert heights == pytest.approx(model.encode_data(from_list(sets)).scores.flatten().tolist())
    figure = drawn(viz.attention(model, from_list(sets, key="pos")))
    assert len(figure.axes[0].collections[0].get_offsets()) == 5


def test_balls_have_each_radius_and_hold_their_points():
    cloud = Data(pos=torch.rand(128, 3))
    figure = drawn(viz.balls(pyg_sets.create_model("pointnet2_ssg", 3, 2), cloud, shown=2))
    for ax, radius in zip(figure.axes, (0.2, 0.4), strict=True):
        circles = ax.findobj(Circle)
        assert [circle.radius for circle in circles] == [radius] * 2
        for circle, members in zip(circles, ax.collections[2::2], strict=True):
            assert np.linalg.norm(members.get_offsets() - circle.center, axis=1).max() <= radius


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: viz.clouds(Data(x=torch.ones(2, 3))), "needs pos"),
        (lambda: viz.clouds(Batch.from_data_list(clouds(65))), "1 to 64 sets"),
        (lambda: viz.clouds(clouds(1)[0], [1, 2]), "20 points or 1 clouds, got 2"),
        (lambda: viz.attention(small_model(), clouds(1)[0]), "no attention"),
        (lambda: viz.balls(small_model(), clouds(1)[0]), "no levels"),
        (lambda: viz.confusion_matrix(np.eye(2), ["a"]), "a name per row"),
        (lambda: viz.learning_curves([]), "at least one epoch"),
    ],
)
def test_bad_input(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()


def test_a_spike_does_not_flatten_a_curve():
    for losses, scale in (([2, 1], "linear"), ([260, 0.1], "log"), ([260, 0], "linear")):
        history = [{"epoch": i, "loss": loss} for i, loss in enumerate(losses)]
        assert viz.learning_curves(history).axes[0].get_yscale() == scale
