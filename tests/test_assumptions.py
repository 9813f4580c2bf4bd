"""What the package assumes of other libraries beyond their documented interface.

A failure here means that one of them has changed. Each test names the code that relies on it.
"""

import importlib
import io
import operator
import re
import signal
from pathlib import Path

import numba
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from lightning.pytorch import LightningModule, Trainer
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch_geometric.data import Batch, Data, Dataset
from torch_geometric.nn import SAGEConv, aggr
from trimesh.exchange import obj, ply, stl

from pyg_sets.capture import _has_hooks
from pyg_sets.data import from_list
from pyg_sets.data.tracing import is_exporting
from pyg_sets.datasets.fingerprints import MOST_KEPT, SKETCH
from pyg_sets.ops.cpu.simd import load_first, store_first

PACKAGE = Path(__file__).parents[1] / "pyg_sets"
TESTED = {
    *("_assert_async", "_check", "_current_level", "_forward_pre_hooks", "_orig_mod", "_version"),
    *("_inc_dict", "_indices", "_num_graphs", "_slice_dict", "_ply_raw", "_pytree"),
    *("_foreach_add_", "_foreach_clamp_min_", "_foreach_div_", "_foreach_lerp", "_foreach_lerp_"),
    *("_foreach_mul_", "_foreach_norm", "_hooks"),
}


def test_every_private_name_of_another_library_has_a_test():
    source = "\n".join(path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py"))
    used = set(re.findall(r"""(?:\.|["'](?=\w{3,}["']))(_[a-z]\w*)""", source))
    ours = set(
        re.findall(r"(?:def |self\.|\n)(_[a-z]\w*)(?=\(\w|\(\n|[\w., ]*(?::.*)? = )", source)
    )
    ours |= {"_joint", "_layout", "_pyg_sets_growth", "_replace", "_sets", "_asdict"}
    assert used - (ours - TESTED) == TESTED


def test_operations_on_lists_act_on_each_tensor():
    """``training/whitening.py`` uses them to launch less."""
    values, ends = (
        [torch.tensor([3.0, 4]), torch.zeros(1)],
        [torch.tensor([9.0, 12]), torch.zeros(1)],
    )
    halfway = torch._foreach_lerp(values, ends, 0.5)
    torch._foreach_lerp_(values, ends, 0.5)
    norms = torch._foreach_norm(values)
    torch._foreach_clamp_min_(norms, [1.0, 2.0])
    torch._foreach_div_(values, norms)
    torch._foreach_mul_(values, 5.0)
    torch._foreach_add_(values, halfway, alpha=-1)
    torch.testing.assert_close(values, [torch.tensor([-3.0, -4]), torch.zeros(1)])


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_hooks_are_kept_in_tables_that_are_named_so(kind):
    """``capture.py`` looks for them there, on each module and for all modules."""
    layer, everywhere = nn.ReLU(), nn.modules.module
    for owner, name in (
        (layer, f"register_{kind}_hook"),
        (everywhere, f"register_module_{kind}_hook"),
    ):
        assert not _has_hooks(vars(owner).items())
        with getattr(owner, name)(print):
            assert _has_hooks(vars(owner).items())
    everywhere._global_is_full_backward_hook = None


def test_the_dual_level_is_negative_only_outside_forward_mode():
    """``ops/backend.py`` looks for tangents only inside it."""
    levels = [forward_ad._current_level]
    with forward_ad.dual_level():
        levels.append(forward_ad._current_level)
    torch.func.jvp(lambda x: levels.append(forward_ad._current_level) or x, *[(torch.ones(1),)] * 2)
    assert [level >= 0 for level in levels] == [False, True, True]


def test_a_weight_made_by_a_hook_is_a_plain_attribute():
    """``nn/dense.py`` refuses such a layer, whose weight would go stale."""
    linear = nn.Linear(2, 2)
    assert not linear._forward_pre_hooks and "weight" not in vars(linear)
    prune.identity(linear, "weight")
    assert linear._forward_pre_hooks and "weight" in vars(linear)


@pytest.mark.parametrize("make", [torch.arange, lambda n: torch.from_numpy(np.arange(n))])
def test_a_tensors_version_counts_writes_from_zero(make):
    """``data/layout.py`` trusts a remembered layout only at version 0."""
    ptr = make(4)
    batch = torch.repeat_interleave(ptr.diff(), output_size=3)
    assert ptr._version == batch._version == 0
    ptr[1:].add_(1)
    assert ptr._version > 0


def test_checks_survive_export():
    """``export.py`` keeps bad sizes from the searches; ``torch._check`` settles traced sizes."""

    class Guarded(nn.Module):
        def forward(self, sizes):
            torch._assert_async(sizes.min() >= 0, "negative")
            count = sizes.sum().item()
            torch._check(count >= 2)
            return sizes.new_zeros(count if count > 1 else 1)

    program = torch.export.export(Guarded(), (torch.tensor([1, 2]),)).module()
    assert len(program(torch.tensor([4, 1]))) == 5
    with pytest.raises(RuntimeError, match="negative"):
        program(torch.tensor([4, -1]))


def test_compiling_is_told_from_exporting():
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x + is_exporting()

    zero = torch.zeros(())
    assert torch.compile(Probe(), backend="eager", fullgraph=True)(zero) == 0
    assert torch.export.export(Probe(), (zero,)).module()(zero) == 1


def test_a_compiled_module_holds_the_original():
    """``architecture.py`` unwraps it."""
    module = nn.Linear(1, 1)
    assert torch.compile(module, backend="eager")._orig_mod is module


def test_a_batch_records_only_what_make_batch_does():
    """``data/convert.py`` writes these records itself."""
    items = [Data(x=torch.ones(n, 2), y=torch.tensor([n])) for n in (2, 1)]
    theirs, ours = Batch.from_data_list(items), from_list([item.x for item in items], [2, 1])

    def hidden(batch):
        return {name for name in (*vars(batch), *vars(batch._store)) if name.startswith("_")}

    assert hidden(ours) - {"_layout"} == hidden(theirs)
    assert ours._num_graphs == theirs._num_graphs and ours._inc_dict.keys() == {"x", "y"}
    torch.testing.assert_close(ours._slice_dict, theirs._slice_dict)
    torch.testing.assert_close(ours[1].to_dict(), items[1].to_dict())
    assert "_layout" not in ours.to_dict()


def test_a_subset_of_a_dataset_is_a_copy_with_indices():
    """``datasets/dataset.py`` folds them into its own ids."""

    class Numbers(Dataset):
        def len(self):
            return 5

        def get(self, idx):
            return idx

    whole = Numbers()
    part = whole[[3, 1]]
    assert whole._indices is None and list(part._indices) == [3, 1]
    part._indices = None
    assert list(part) == [0, 1, 2, 3, 4]


def test_convolutions_call_an_aggregation_as_ours_expect():
    """``nn/aggr`` replaces ``Aggregation.__call__``, and ``MultiPool`` gives its width."""
    calls = []

    class Recorded(aggr.Aggregation):
        def __call__(self, x, index, **options):
            calls.append(options)
            return x.new_zeros(options["dim_size"], 1)

    class Wide(aggr.MultiAggregation):
        def get_out_channels(self, in_channels):
            return 7

    SAGEConv(1, 1, aggr=Recorded())(torch.ones(3, 1), torch.tensor([[0], [1]]))
    assert calls == [{"ptr": None, "dim_size": 3, "dim": -2}]
    assert SAGEConv(2, 4, aggr=Wide(["sum", "max"])).lin_l.in_channels == 7


def test_numbas_code_generator():
    """``ops/cpu/lanes.py`` and ``simd.py`` use these parts of ``numba.core``."""
    features = []

    @intrinsic
    def total(typing, array, count):
        def lower(context, builder, signature, args):
            features.append(context.codegen().magic_tuple()[2])
            data = context.make_array(array)(context, builder, args[0]).data
            found = cgutils.alloca_once_value(builder, context.get_data_type(array.dtype)(0))
            with cgutils.for_range(builder, args[1]) as loop:
                item = builder.load(builder.gep(data, [loop.index]))
                builder.store(builder.add(builder.load(found), item), found)
            last = context.cast(builder, builder.load(found), array.dtype, numba.float64)
            return context.make_tuple(builder, signature.return_type, [last, cgutils.true_bit])

        return numba.types.Tuple([numba.float64, numba.boolean])(array, count), lower

    assert numba.njit(lambda x: total(x, 3))(np.arange(1, 6)) == (6, True)
    assert isinstance(cgutils.voidptr_t, ir.PointerType) and cgutils.false_bit.constant == 0
    # `simd.py` chooses its width from the settings, so they must be what is compiled for.
    host = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
    assert ("+avx512f" in features[0]) == ("+avx512f" in host)


def test_llvms_masked_loads_and_stores_stop_at_their_count():
    """``ops/cpu/simd.py`` spells out their signatures, which differ between LLVM's versions."""

    @numba.njit
    def doubled(source, target):
        vector = load_first(source, 1, 2)
        store_first(target, 1, 3, operator.add(vector, vector))

    target = np.full(5, -1, np.float32)
    doubled(np.arange(5, dtype=np.float32), target)
    assert target.tolist() == [-1, 2, 4, 0, -1]


def test_numbas_cache_files_are_named_after_the_qualified_name(tmp_path, monkeypatch):
    """``ops/cpu/jit.py`` keeps a kernel's twins, and its older versions, apart by that name."""

    def source():
        return 1

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    source.__qualname__ = "twin_serial"
    numba.njit(cache=True)(source)()
    assert [*tmp_path.rglob("*twin_serial*.nbi")]


def test_lightning_turns_ctrl_c_into_an_exit_and_restores_sigterm():
    """``training/checkpoints.py`` undoes the first, and relies on the second."""

    class Stopped(LightningModule):
        def configure_optimizers(self):
            return torch.optim.SGD([nn.Parameter(torch.ones(1))])

        def training_step(self, batch):
            signal.signal(signal.SIGTERM, print)
            raise KeyboardInterrupt

    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    trainer = Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    try:
        with pytest.raises(SystemExit) as stop:
            trainer.fit(Stopped(), [torch.ones(1)])
        assert isinstance(stop.value.__context__, KeyboardInterrupt)
        assert signal.getsignal(signal.SIGTERM) == before[signal.SIGTERM]
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def test_the_module_of_lightning_whose_warnings_are_hidden_exists():
    """``training/fitting.py`` names it."""
    assert importlib.util.find_spec("lightning.pytorch.utilities._pytree")


def test_trimesh_keeps_every_ply_property_in_its_metadata():
    """``datasets/readers/meshes.py`` reads them there, and tells lists by a comma in their type."""
    properties = [*(f"double {axis}" for axis in "xyz"), "uchar red", "list uchar int ids"]
    header = "".join(f"property {line}\n" for line in properties)
    text = f"ply\nformat ascii 1.0\nelement vertex 1\n{header}end_header\n1 2 3 200 2 8 9\n"
    vertex = ply.load_ply(io.BytesIO(text.encode()))["metadata"]["_ply_raw"]["vertex"]
    assert [name for name, kind in vertex["properties"].items() if "," in kind] == ["ids"]
    assert [name for name, kind in vertex["properties"].items() if "f" in kind] == [*"xyz"]
    assert np.ravel(vertex["data"]["red"]).tolist() == [200]


def test_trimeshs_loaders_neither_merge_nor_reorder_vertices():
    """Labels per element in ``datasets/readers/meshes.py`` follow the file's order."""
    points = [[3, 0, 0], [9, 9, 9], [0, 1, 0], [0, 1, 0], [0, 0, 2]]
    text = "".join(f"v {x} {y} {z}\n" for x, y, z in points) + "f 5 1 4\n"
    loaded = obj.load_obj(io.StringIO(text), maintain_order=True)
    (mesh,) = loaded["geometry"].values() if "geometry" in loaded else [loaded]
    assert mesh["vertices"].tolist() == points and mesh["faces"].tolist() == [[4, 0, 3]]
    facet = np.float32([[0, 0, 0], *points[2:]]).tobytes() + b"\0\0"
    mesh = stl.load_stl_binary(io.BytesIO(bytes(80) + b"\2\0\0\0" + 2 * facet))
    assert mesh["vertices"].tolist() == 2 * points[2:]


def test_safetensors_holds_the_largest_header_that_we_write(tmp_path):
    """``datasets/fingerprints.py`` keeps a million sets, and a header is limited in size."""
    text = "a" * (MOST_KEPT * (SKETCH.itemsize + 8) * 4 // 3)
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "file", {"text": text})
    with safetensors.safe_open(tmp_path / "file", "pt") as file:
        assert len(file.metadata()["text"]) == len(text)
    (tmp_path / "file").unlink()
