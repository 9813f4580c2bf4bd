import os
import signal
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from torch_geometric import transforms as T
from torch_geometric.data import Batch, Data, InMemoryDataset

import pyg_sets
from pyg_sets.datasets import open_data
from pyg_sets.training import Recipe, checkpoints, evaluate, fit, predict, schedule, task_loss
from pyg_sets.training.batches import BatchPlan, move
from pyg_sets.training.module import SetTraining
from pyg_sets.transforms import Augment
from tests.training.samples import assert_same_weights, clouds, small_model, write_clouds

QUICK = {"batch_size": 4, "seed": 1, "progress": False}  # Three steps an epoch.


def in_step(step, action):
    def call(trainer, module, *_):
        if module.schedule.step + 1 == step:
            action()

    return LambdaCallback(on_after_backward=call)


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def crash():
    raise MemoryError


class Tetrahedra(InMemoryDataset):
    """Meshes that are sampled anew at each access, as PyG's ModelNet is."""

    def __init__(self):
        super().__init__(transform=T.Compose([T.SamplePoints(40), T.FixedPoints(30)]))
        face = torch.tensor([[0, 0, 0, 1], [1, 1, 2, 2], [2, 3, 3, 3]])
        meshes = [Data(pos=cloud.pos[:4], face=face, y=cloud.y) for cloud in clouds()]
        self.data, self.slices = self.collate(meshes)


@pytest.fixture
def clock(monkeypatch):
    """Each step takes one second."""
    ticks = count(1)
    monkeypatch.setattr(schedule, "monotonic", lambda: next(ticks))


def test_it_learns_and_reports_each_epoch():
    model = small_model()
    result = fit(model, clouds(48), clouds(9, seed=1), epochs=6, lr=0.02, **QUICK)
    assert [row["epoch"] for row in result.history] == [1, 2, 3, 4, 5, 6]
    assert result.history[-1]["val_accuracy"] == evaluate(model, clouds(9, seed=1))["accuracy"] == 1
    assert not model.training


def test_a_run_of_a_few_steps_has_usable_running_statistics():
    model, data = small_model(), clouds()
    for item in data:
        item.pos *= 0.01
    fit(model, data, epochs=1, lr=1e-9, batch_size=12, augment=False, progress=False)
    norm = next(m for m in model.modules() if isinstance(m, torch.nn.BatchNorm1d))
    assert norm.running_var.max() < 1e-3
    assert norm.momentum == 0.1


@pytest.mark.parametrize("budget", [{"epochs": 10}, {"minutes": 1 / 6}])
def test_running_statistics_belong_to_the_last_weights(budget, clock):
    model, data = small_model(dropout=0.0), clouds()
    fit(model, data, lr=0.05, batch_size=12, augment=False, progress=False, **budget)
    batch = Batch.from_data_list(data)
    running, own = model(batch), model.train()(batch)
    assert (running - own).abs().max() < 0.1 * own.abs().max()


def test_mixed_precision_with_clipping():
    model, kinds = small_model(), set()
    model.head.register_forward_hook(lambda *_: kinds.add(torch.is_autocast_enabled("cpu")))
    options = {"precision": "bf16-mixed", "gradient_clip_val": 1.0}
    history = fit(model, clouds(), epochs=4, lr=0.02, trainer_options=options, **QUICK).history
    assert kinds == {True} and history[-1]["loss"] < history[0]["loss"]
    assert model.head[-1].linear.weight.dtype == torch.float32


def test_training_repeats_under_deterministic_algorithms():
    """The mode also fills new memory with NaN, which shows whatever reads it unwritten."""
    models = small_model(), small_model()
    torch.use_deterministic_algorithms(True)
    try:
        for model in models:
            fit(model, clouds(), clouds(3), epochs=20, subsample=8, **QUICK)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_weights(*models)


@pytest.mark.parametrize("on_device", [True, False])
def test_a_whole_step_reads_nothing_from_the_device(on_device, tmp_path):
    """Meta tensors have no values, so whatever would wait for a card raises."""
    data, meta = open_data(write_clouds(tmp_path)).train, torch.device("meta")
    model, recipe = small_model(), Recipe(epochs=100, subsample=8)
    optimizer = torch.optim.SGD(model.parameters())
    plan = BatchPlan(data.to(meta) if on_device else data, 4, seed=0)
    clock = schedule.Schedule(recipe, 0, optimizer, plan.steps_per_epoch)
    module = SetTraining(model, plan, None, clock, optimizer, None, Augment(rotate=180), 0)
    norms = schedule.NormMomentum(model, clock)
    norms.on_train_start()
    module.to(meta)
    norms.on_train_batch_start()
    loss = module.training_step(module.transfer_batch_to_device(plan[0], meta, 0))
    loss.backward()
    clock.on_train_batch_end(SimpleNamespace(world_size=1), module)
    module.watch.on_train_batch_end(None, module, {"loss": loss.detach()})
    assert all(parameter.grad.is_meta for parameter in model.parameters())

    wrong = Batch.from_data_list([Data(pos=torch.ones(2, 3), y=torch.tensor([3]))])
    with pytest.raises(ValueError, match="has 3 classes, but y has the class id 3"):
        module.transfer_batch_to_device(wrong, meta, 0)


def test_torch_governs_the_seed_and_validation_changes_nothing():
    models = [small_model() for _ in range(3)]
    for model, seed, val in zip(models, (5, 5, 6), (None, clouds(), None), strict=True):
        torch.manual_seed(seed)
        fit(model, clouds(), val, epochs=2, progress=False)
    assert_same_weights(models[0], models[1])
    assert not torch.equal(models[0].head[-1].linear.weight, models[2].head[-1].linear.weight)


@pytest.mark.parametrize(("sets", "batch_size", "processes"), [(33, 32, 1), (10, 2, 3), (7, 4, 2)])
def test_each_epoch_has_every_set_once_in_even_batches(sets, batch_size, processes):
    plan = BatchPlan(range(sets), batch_size, seed=0, processes=processes)
    steps = range(plan.steps_per_epoch, 2 * plan.steps_per_epoch)
    batches = [plan.indices(step, rank) for step in steps for rank in range(processes)]
    assert sorted(np.concatenate(batches)) == list(range(sets))
    sizes = [len(batch) for batch in batches]
    assert max(sizes) - 1 <= min(sizes) <= max(sizes) <= batch_size
    assert not np.array_equal(plan.indices(0), plan.indices(plan.steps_per_epoch))


def test_no_process_is_left_without_a_batch():
    assert len(BatchPlan(range(1), 32, seed=0, rank=1, processes=2).indices(0)) == 1


def test_a_moved_batch_keeps_its_layout_so_that_no_model_reads_the_device():
    batch = move(Batch.from_data_list(clouds(3)), torch.device("meta"), torch.float16)
    assert (batch.pos.device.type, batch.pos.dtype) == ("meta", torch.float16)
    assert small_model().read(batch)[1].host_sizes.tolist() == [20, 21, 22]


@pytest.mark.parametrize(
    ("stops", "action"),
    [([1], ctrl_c), ([3], ctrl_c), ([4, 5, 6], ctrl_c), ([9], ctrl_c), ([2], crash), ([8], crash)],
)
def test_resuming_gives_the_weights_of_an_unbroken_run(stops, action, tmp_path):
    whole = small_model()
    expected = fit(whole, clouds(), clouds(3), epochs=3, **QUICK).history
    options = {"epochs": 3, "checkpoint": tmp_path / "last.pt", "resume": True, **QUICK}
    for step in stops:
        with pytest.raises((KeyboardInterrupt, MemoryError)):
            fit(small_model(), clouds(), clouds(3), callbacks=[in_step(step, action)], **options)
        if action is ctrl_c:
            assert checkpoints.read_checkpoint(tmp_path / "last.pt")["global_step"] == step
    model = small_model()
    history = fit(model, clouds(), clouds(3), **options).history
    assert_same_weights(model, whole)
    assert [row | {"seconds": 0} for row in history] == [row | {"seconds": 0} for row in expected]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_or_a_late_ctrl_c_is_not_lost():
    twice = in_step(2, lambda: (ctrl_c(), ctrl_c()))
    early = LambdaCallback(on_fit_start=lambda *_: ctrl_c())
    late = LambdaCallback(on_train_end=lambda *_: ctrl_c())
    for callback in (early, twice, late):
        with pytest.raises(KeyboardInterrupt):
            fit(small_model(), clouds(), epochs=1, callbacks=[callback], **QUICK)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_pause_is_not_charged(clock):
    def pause():
        for _ in range(100):
            schedule.monotonic()
        os.kill(os.getpid(), signal.SIGCONT)

    result = fit(small_model(), clouds(), epochs=2, callbacks=[in_step(3, pause)], **QUICK)
    assert result.history[-1]["seconds"] == 4


def test_a_long_epoch_is_saved_on_the_way(clock, monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoints, "WITHIN_EPOCH", 3)
    options = {"epochs": 1, "checkpoint": tmp_path / "last.pt", "resume": True, **QUICK}
    with pytest.raises(MemoryError):
        fit(small_model(), clouds(40), callbacks=[in_step(6, crash)], **options)
    assert checkpoints.read_checkpoint(tmp_path / "last.pt")["global_step"] == 4


def test_datasets_that_sample_at_each_access_resume_too_and_score_the_same_twice(tmp_path):
    whole, model = small_model(), small_model()
    fit(whole, Tetrahedra(), epochs=2, workers=1, **QUICK)
    options = {"epochs": 2, "checkpoint": tmp_path / "last.pt", "resume": True, **QUICK}
    with pytest.raises(KeyboardInterrupt):
        fit(small_model(), Tetrahedra(), callbacks=[in_step(4, ctrl_c)], **options)
    fit(model, Tetrahedra(), **options)
    assert_same_weights(model, whole)
    assert evaluate(model, Tetrahedra()) == evaluate(model, Tetrahedra())


def test_a_budget_fits_the_schedule_and_resumes_with_the_time_left(clock, tmp_path):
    rates, sizes = [], []

    def loss(model, batch):
        sizes.append(len(batch.pos) / batch.num_graphs)
        return task_loss(model, batch)

    record = LambdaCallback(
        on_train_batch_start=lambda t, *_: rates.append(t.optimizers[0].param_groups[0]["lr"])
    )
    options = {"minutes": 0.5, "subsample": 8, "loss": loss, "resume": True, **QUICK}
    options["checkpoint"] = tmp_path / "last.pt"
    with pytest.raises(KeyboardInterrupt):
        fit(small_model(), clouds(), callbacks=[record, in_step(10, ctrl_c)], **options)
    model = small_model()
    history = fit(model, clouds(), callbacks=[record], **options).history
    assert history[-1]["seconds"] == 30
    assert len(rates) == 32  # The first step of each start is not charged.
    assert max(rates) == pytest.approx(2e-3, rel=0.01) and rates[-1] < 1e-5
    assert sizes[:28] == [8] * 28 and min(sizes[28:]) >= 20

    again = small_model()
    assert fit(again, clouds(), callbacks=[record], **options).history == history
    assert len(rates) == 32
    assert_same_weights(again, model)


def test_a_checkpoint_is_neither_overwritten_nor_used_for_another_run(tmp_path):
    path = tmp_path / "last.pt"
    options = {"epochs": 1, "checkpoint": path, **QUICK}
    fit(small_model(), clouds(), **options)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="resume=True"):
        fit(small_model(), clouds(), **options)
    options["resume"] = True
    with pytest.raises(ValueError, match="with epochs 1, not 2"):
        fit(small_model(), clouds(), **options | {"epochs": 2})
    with pytest.raises(ValueError, match="with data 12 sets, not 9 sets"):
        fit(small_model(), clouds(9), **options)
    with pytest.raises(ValueError, match=r"with dropout 0\.3, not 0\.5"):
        fit(small_model(dropout=0.5), clouds(), **options)
    assert path.read_bytes() == before


def test_a_damaged_or_hostile_checkpoint_is_refused(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    path = tmp_path / "last.pt"
    torch.save({"pyg_sets": Touch()}, path)
    for content in (path.read_bytes(), path.read_bytes()[:200], b"", b"text"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            fit(small_model(), clouds(), checkpoint=path, resume=True)
    assert not (tmp_path / "ran").exists()


def test_a_nan_input_is_named():
    data = clouds()
    data[5].pos[0, 0] = torch.nan
    with pytest.raises(FloatingPointError, match=r"loss became nan.*set 5 has NaN.*in pos"):
        fit(small_model(), data, epochs=1, **QUICK)


@pytest.mark.parametrize(
    ("step", "event"), [(4, "loss became nan at step 5"), (6, "weights stopped")]
)
def test_divergence_keeps_the_last_good_checkpoint(step, event, monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoints, "BETWEEN_EPOCHS", 0)
    model, path = small_model(), tmp_path / "last.pt"
    spoil = in_step(step, lambda: model.head[-1].linear.weight.data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match=f"{event}.*diverged.*below 0.002"):
        fit(model, clouds(), epochs=3, checkpoint=path, callbacks=[spoil], **QUICK)
    assert checkpoints.read_checkpoint(path)["global_step"] == 3
    result = fit(model, clouds(), epochs=3, lr=1e-4, checkpoint=path, resume=True, **QUICK)
    assert np.isfinite(result.history[-1]["loss"])
    assert result.optimizer.param_groups[0]["lr"] == 1e-4


def test_own_loss_optimiser_and_callbacks():
    model, before = small_model(), small_model()
    bias = model.head[-1].linear.bias
    optimizer = torch.optim.SGD([bias], lr=1.0, momentum=0.5)
    result = fit(
        model,
        clouds(),
        loss=lambda model, batch: 1 + 0 * model(batch).sum() + (bias - bias.detach()).sum(),
        optimizer=optimizer,
        callbacks=[EarlyStopping("loss", patience=1)],
        **QUICK,
    )
    assert [row["loss"] for row in result.history] == [1, 1]
    assert (bias < before.head[-1].linear.bias - 1).all()
    assert torch.equal(model.head[-1].linear.weight, before.head[-1].linear.weight)
    assert optimizer.param_groups[0]["lr"] == 1 and "momentum_buffer" in optimizer.state[bias]


def test_regression_on_plain_data_in_float64(tmp_path):
    data = [Data(x=cloud.pos, y=cloud.pos.amax(0, keepdim=True)[:, :2]) for cloud in clouds(24)]
    model = pyg_sets.create_model("simple", 3, 2, element_channels=[32]).double()
    fit(model, data, epochs=10, lr=0.01, **QUICK)
    pyg_sets.save(model, tmp_path / "m")
    values = predict(pyg_sets.load(tmp_path / "m"), data).values
    error = (values - torch.cat([item.y for item in data])).abs().mean().item()
    assert evaluate(model, data)["mae"] == pytest.approx(error) and error < 0.3


@pytest.mark.parametrize(
    ("name", "options", "points"),
    [
        ("simple", {}, 300),
        ("simple", {"reduce": "sum"}, 0),
        ("simple", {"level": "element"}, 0),
        ("pointnet2_ssg", {}, 0),
    ],
)
def test_only_flat_classifiers_train_on_subsets(name, options, points):
    model = pyg_sets.create_model(name, 3, 2, **options)
    data = [Data(pos=torch.randn(1200, 3), y=torch.tensor([0]))]
    idle = {"loss": lambda model, batch: next(model.parameters()).sum(), "epochs": 1, **QUICK}
    assert fit(model, data, **idle).recipe.subsample == points


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 1, "minutes": 1}, "not both"),
        ({"epochs": 0}, "epochs must be"),
        ({"minutes": float("nan")}, "minutes must be"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "torch finds"),
        ({"processes": 0}, "at least 1"),
        ({"resume": True}, "needs the checkpoint"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit(small_model(), clouds(), **options)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_batches_of_very_few_sets_give_a_model_that_works_in_eval_mode(batch_size):
    model = small_model(dropout=0.0)
    fit(model, clouds(24), epochs=12, batch_size=batch_size, lr=0.01, seed=0, progress=False)
    assert evaluate(model, clouds(30, seed=1))["accuracy"] > 0.9
