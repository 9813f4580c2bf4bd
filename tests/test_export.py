import onnxruntime
import pytest
import torch

from pyg_sets import create_model
from pyg_sets.export import TensorModel, export
from pyg_sets.models import HierarchicalModel
from pyg_sets.testing import random_sets
from tests.contract.case import CHANNELS
from tests.contract.subjects import MODELS

# Tracing is slow, so only models whose decoder is new are traced at both levels.
NAMES = [
    name for name in MODELS if name.endswith("-set") or name.startswith(("simple", "pointnet2_s"))
]


def inputs(sizes):
    return random_sets(sizes, CHANNELS)[0], torch.tensor(sizes)


@pytest.mark.parametrize("name", NAMES)
def test_one_program_takes_any_sizes(name, tmp_path):
    model = MODELS[name].build().eval()
    program = export(model)
    runners = [program.module()]
    if not isinstance(model, HierarchicalModel):
        torch.onnx.export(program, (), tmp_path / "model.onnx", verbose=False)
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        runners.append(
            lambda x, counts: torch.from_numpy(
                session.run(None, {"x": x.numpy(), "sizes": counts.numpy()})[0]
            )
        )
    for sizes in (150, 0, 1, 37, 0), (64,), (1,), (9, 9):
        x, counts = inputs(sizes)
        if sizes == (9, 9):
            x[3, 4] = torch.nan
        expected = TensorModel(model)(x, counts)
        for run in runners:
            torch.testing.assert_close(
                run(x, counts), expected, rtol=1e-4, atol=1e-4, equal_nan=True
            )
    with pytest.raises(RuntimeError, match="add up to the rows"):
        runners[0](x, counts + 1)


def test_a_condition_and_a_saved_program(tmp_path):
    model = create_model("simple", CHANNELS, 2, condition_channels=2)
    with pytest.raises(ValueError, match="eval mode"):
        export(model)
    torch.export.save(export(model.eval()), tmp_path / "model.pt2")
    arguments = *inputs((4, 0, 6, 1, 2)), torch.randn(5, 2)
    actual = torch.export.load(tmp_path / "model.pt2").module()(*arguments)
    torch.testing.assert_close(actual, TensorModel(model)(*arguments))
