import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import pyg_sets
from pyg_sets import storage
from pyg_sets.data import from_list
from pyg_sets.datasets import open_data
from pyg_sets.training import predict, schema_of
from tests.training.samples import assert_same_weights, small_model

FILES = Path(__file__).parent / "files"


@pytest.fixture
def path(tmp_path):
    pyg_sets.save(small_model(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, change):
    """Edit the header as a deliberate writer would, checksum included."""
    weights = safetensors.torch.load(path.read_bytes())
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["pyg_sets"])
    change(header)
    header["checksum"] = storage._checksum(header, weights)
    path.write_bytes(safetensors.torch.save(weights, {"pyg_sets": json.dumps(header)}))


@pytest.mark.parametrize("name", pyg_sets.list_models())
def test_every_model_comes_back_the_same(name, tmp_path):
    data = from_list([torch.randn(40, 3), torch.randn(30, 3)], key="pos")
    model = pyg_sets.create_model(name, 3, 4)
    model.metadata = {"classes": ["é", "=1+1"], "scale": 0.1}
    pyg_sets.save(model, tmp_path / "m")
    loaded = pyg_sets.load(tmp_path / "m")
    assert type(loaded) is type(model) and not loaded.training
    assert (loaded.config, loaded.metadata) == (model.config, model.metadata)
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert torch.equal(loaded(data), model.eval()(data))


def test_a_file_of_format_1_opens_and_answers_as_it_did():
    """Release 0.1.0 wrote it. Never write it again: a new format gets a file of its own."""
    model, table = pyg_sets.load(FILES / "format1.safetensors"), FILES / "scans.csv"
    found = predict(model, table)
    assert found.columns == ["post", "rod"]
    expected = [0.32994, 0.73668, 0.66586, 0.61918, 0.26752, 0.68405, 0.27707, 0.74901]
    assert found.values[:, 1].tolist() == pytest.approx(expected, abs=2e-5)
    assert open_data(table, schema=schema_of(model)).test.names == ["s2", "s3"]


def test_a_hierarchy_of_format_1_samples_and_groups_as_it_did():
    clouds = (torch.arange(240.0) ** 2 % 37 / 37).view(2, 40, 3)
    data = from_list([clouds[0], 0.6 * clouds[1]], key="pos")
    found = pyg_sets.load(FILES / "format1_hierarchy.safetensors")(data).flatten().tolist()
    assert found == pytest.approx([0.43361, -0.74466, 0.26378, -0.53829], abs=2e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_dtype_is_kept(dtype, path):
    model = small_model().to(dtype)
    pyg_sets.save(model, path)
    assert_same_weights(pyg_sets.load(path), model)


def test_a_run_folder_loads_and_the_random_state_is_untouched(path):
    expected, state = small_model(), torch.get_rng_state()
    assert_same_weights(pyg_sets.load(path.parent), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_compiled_model_saves_as_itself(path):
    model = small_model(5)
    pyg_sets.save(torch.compile(model, backend="eager"), path)
    assert_same_weights(pyg_sets.load(path), model)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:100],
        lambda content: content[:-1],
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        lambda content: content.replace(b"0.3", b"0.4"),
        lambda content: content.replace(b"checksum", b"chocksum"),
        lambda content: b"\xff" * 8 + content[8:],
    ],
)
def test_damage_is_named(damage, path):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        pyg_sets.load(path)


def test_a_pickle_is_not_run(path, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(Touch(), path)
    with pytest.raises(ValueError, match="not a model file"):
        pyg_sets.load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h: h.update(format_version=2), "format version 2.*upgrade"),
        (lambda h: h["config"].update(name="later"), "unknown model 'later'"),
        (lambda h: h["config"].update(out_channels=10**12), "gives.*1000000000000"),
    ],
)
def test_headers_that_cannot_be_followed(change, message, path):
    rewrite(path, change)
    with pytest.raises(ValueError, match=message):
        pyg_sets.load(path)


def test_missing_and_foreign_files(path, tmp_path):
    with pytest.raises(FileNotFoundError, match="no model file"):
        pyg_sets.load(tmp_path / "absent")
    safetensors.torch.save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="did not write it"):
        pyg_sets.load(path)


def test_what_could_not_be_loaded_is_not_saved(path):
    before, model = path.read_bytes(), small_model()
    model.extra = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match=r"could not be loaded again: extra\.bias"):
        pyg_sets.save(model, path)
    model.metadata["set"] = {1}
    with pytest.raises(TypeError, match="plain JSON"):
        pyg_sets.save(model, path)
    with pytest.raises(TypeError, match="got Linear"):
        pyg_sets.save(model.extra, path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("layer", "name", "value"),
    [
        ("head.layers.0", "act", torch.nn.GELU()),
        ("head.layers.0", "act", None),
        ("head.layers.2", "act", torch.nn.Tanh()),
        ("head.layers.0.norm", "eps", 0.1),
        ("levels.0.scales.0", "r", 0.3),
    ],
)
def test_a_change_by_hand_is_never_lost_in_silence(layer, name, value, path):
    """None of these changes the shape of a weight."""
    model = pyg_sets.create_model("pointnet2_ssg", 3, 4)
    setattr(model.get_submodule(layer), name, value)
    for rebuild in (lambda: pyg_sets.save(model, path), lambda: pyg_sets.extend(model, outputs=1)):
        with pytest.raises(ValueError, match=f"{layer}.{name} is .* subclass"):
            rebuild()


def test_changes_that_only_training_sees_are_saved(path):
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(small_model())
    model.head[0].dropout, model.head[0].norm.momentum = 0.9, 0.5
    pyg_sets.save(model, path)
    assert_same_weights(pyg_sets.load(path), model)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    before = path.read_bytes()
    with pytest.raises(OSError, match="full"), storage.atomic_write(path) as temporary:
        temporary.write_bytes(b"half")
        raise OSError("the disk is full")
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_subclass_that_passes_its_options_on_saves_them(path):
    @pyg_sets.models.register_model("simple_with_tanh")
    class WithTanh(pyg_sets.models.Simple):
        def __init__(self, in_channels, out_channels, **options):
            super().__init__(in_channels, out_channels, act="tanh", **options)

    try:
        model = pyg_sets.create_model("simple_with_tanh", 3, 2, element_channels=[5])
        pyg_sets.save(model, path)
        assert pyg_sets.load(path).config == model.config
        assert model.config["element_channels"] == [5]
    finally:
        del pyg_sets.models.registry._MODELS["simple_with_tanh"]


def test_a_head_of_another_kind_is_named():
    model = small_model()
    model.head = torch.nn.Linear(16, 3)
    with pytest.raises(TypeError, match=r"head must be a pyg_sets\.nn\.SharedMLP, got Linear"):
        model(from_list([torch.rand(5, 3)], key="pos"))


def test_options_may_be_numbers_of_numpy(path):
    options = {"k": np.int32(4), "r": [np.float32(0.3)] * 3, "global_channels": [np.int64(8)]}
    model = pyg_sets.create_model("pointnet2_lite", np.int64(3), np.int64(2), **options)
    pyg_sets.save(pyg_sets.extend(model, outputs=1), path)
    pyg_sets.save(model, path)
    assert pyg_sets.load(path).out_channels == 2


def test_a_changed_list_or_a_setting_that_was_none_is_not_lost(path):
    staged = pyg_sets.create_model("context", 3, 2)
    staged.network.sources = [0, 1, 1]
    nearest = pyg_sets.create_model("pointnet2_ssg", 3, 2, r=[[None], [None]])
    nearest.levels[0].scales[0].r = 0.1
    for model, message in ((staged, r"sources is \[0, 1, 1\]"), (nearest, r"r is 0\.1")):
        with pytest.raises(ValueError, match=message):
            pyg_sets.save(model, path)
