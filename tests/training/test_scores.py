import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from torch.nn import functional as F
from torch_geometric.data import Batch, Data

import pyg_sets
from pyg_sets.training import cross_entropy, evaluate, metrics, predict, squared_error, task_loss
from tests.training.samples import clouds, small_model


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_masked_classes_and_missing_labels_are_left_out(smoothing):
    logits, labels = torch.randn(6, 4, requires_grad=True), torch.tensor([0, 3, -1, 2, 1, -1])
    masked = torch.cat([logits, torch.full((6, 2), -torch.inf)], dim=1)
    found = cross_entropy(masked, labels, smoothing)
    expected = F.cross_entropy(logits, labels, ignore_index=-1, label_smoothing=smoothing)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (found, expected)))


def test_missing_targets_get_no_gradient_and_nan_outputs_show():
    outputs = torch.ones(2, 2, requires_grad=True)
    squared_error(outputs, torch.tensor([[3, torch.nan], [torch.nan, 1]])).backward()
    assert outputs.grad.tolist() == [[-2, 0], [0, 0]]
    assert squared_error(torch.tensor([[torch.nan]]), torch.ones(1)).isnan()
    assert cross_entropy(torch.tensor([[0, torch.nan]]), torch.tensor([0]), 0.1).isnan()


def test_the_penalty_is_part_of_the_loss():
    model, batch = pyg_sets.create_model("pointnet", 3, 3).eval(), Batch.from_data_list(clouds(3))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        logits, penalty = model(batch, return_penalty=True)
        assert penalty > 1e-4
        assert task_loss(model, batch) == pytest.approx(F.cross_entropy(logits, batch.y) + penalty)


def test_metrics_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    labels, predicted = random.integers(4, size=(2, 200))
    counts = metrics.class_counts(labels, predicted, 6)  # Two classes never occur.
    assert metrics.class_scores(counts) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(labels, predicted),
            "mean_class_accuracy": reference.balanced_accuracy_score(labels, predicted),
            "macro_f1": reference.f1_score(labels, predicted, average="macro"),
        }
    )
    jaccard = reference.jaccard_score(labels, predicted, average="macro")
    assert metrics.mean_iou(counts) == pytest.approx(jaccard)
    assert metrics.set_iou(labels, predicted) == pytest.approx(jaccard)
    auc = reference.roc_auc_score(labels > 1, predicted)
    assert metrics.roc_auc(labels > 1, predicted) == pytest.approx(auc)
    targets, values = random.normal(size=(2, 50, 2))
    assert metrics.regression_scores(targets, values) == pytest.approx(
        {
            "rmse": reference.mean_squared_error(targets, values) ** 0.5,
            "mae": reference.mean_absolute_error(targets, values),
            "r2": reference.r2_score(targets, values),
        }
    )


def test_constant_targets_have_no_r2():
    scores = metrics.regression_scores(np.full((3, 1), 0.1), np.full((3, 1), 2.1))
    assert scores == pytest.approx({"rmse": 2, "mae": 2})


@pytest.mark.parametrize("batch_size", [1, 4, None])
def test_every_set_counts_once_whatever_the_batch_size(batch_size):
    model, data = small_model(2).eval(), clouds(11)
    for item in data:
        item.y %= 2
    batch = Batch.from_data_list(data)
    logits, scores = model(batch).detach(), evaluate(model, data, batch_size=batch_size)
    assert scores["sets"] == 11
    assert scores["loss"] == pytest.approx(F.cross_entropy(logits, batch.y).item())
    assert scores["confusion"] == reference.confusion_matrix(batch.y, logits.argmax(1)).tolist()
    auc = reference.roc_auc_score(batch.y, logits.double().softmax(1)[:, 1])
    assert scores["roc_auc"] == pytest.approx(auc)


def test_element_scores_by_hand():
    class Echo(pyg_sets.models.Simple):
        def forward(self, data):
            return data.x

    def item(said, labels):
        return Data(x=torch.eye(3)[said], y=torch.tensor(labels))

    data = [item([0, 0, 1, 1], [0, 1, 1, 1]), item([2, 2, 0], [2, 2, -1])]
    scores = evaluate(Echo(3, 3, level="element"), data)
    assert scores["accuracy"] == pytest.approx(5 / 6)
    assert scores["miou"] == pytest.approx((1 / 2 + 2 / 3 + 1) / 3)
    assert scores["instance_miou"] == pytest.approx(((1 / 2 + 2 / 3) / 2 + 1) / 2)


def test_scoring_leaves_the_model_as_it_was():
    model = small_model().train()
    model.head.eval()
    modes = [module.training for module in model.modules()]
    assert evaluate(model, clouds()) == evaluate(small_model().eval(), clouds())
    assert [module.training for module in model.modules()] == modes


def test_a_nan_is_never_scored_as_a_class():
    data = clouds()
    data[7].pos[3, 1] = torch.nan
    for run in (evaluate, predict):
        with pytest.raises(ValueError, match="set 7 is not finite"):
            run(small_model(), data)


def test_labels_that_do_not_suit_the_model():
    with pytest.raises(ValueError, match="2 classes, but y has the class id 2"):
        evaluate(small_model(2), clouds())
    with pytest.raises(ValueError, match="one class id per element"):
        evaluate(small_model(level="element"), clouds())
    with pytest.raises(ValueError, match="expected labels"):
        evaluate(small_model(), [Data(pos=torch.zeros(4, 3))])
    with pytest.raises(ValueError, match="does not record how to prepare files"):
        predict(small_model(), "cloud.xyz")
