"""Model files: weights as safetensors, with the configuration as JSON in the header."""

import json
import os
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pyg_sets import __version__
from pyg_sets.architecture import check_same_layers, unwrapped
from pyg_sets.models import SetModel, create_model

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"
_KEY = "pyg_sets"


def save(model: SetModel, path: str | os.PathLike[str]) -> None:
    """Write the model's architecture, weights and ``metadata`` to one file, atomically.

    A model that :func:`load` could not rebuild is refused.
    """
    model = unwrapped(model)  # type: ignore[assignment]
    if not isinstance(model, SetModel):
        raise TypeError(
            f"expected a model from pyg_sets.create_model, got {type(model).__name__}: "
            "save other modules through their state_dict"
        )
    # Copies, since safetensors refuses tensors that share memory or have strides.
    weights = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in model.state_dict().items()
    }
    header = {
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "config": model.config,
        "metadata": model.metadata,
    }
    try:
        header = json.loads(json.dumps(header))
    except TypeError as error:
        raise TypeError(f"a model's config and metadata must be plain JSON: {error}") from None
    try:
        check_same_layers(model, _check_fit(header["config"], weights))
    except ValueError as error:
        raise ValueError(f"this model could not be loaded again: {error}") from None
    header["checksum"] = _checksum(header, weights)
    content = safetensors.torch.save(weights, metadata={_KEY: json.dumps(header)})
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def load(path: str | os.PathLike[str], *, device: torch.device | str = "cpu") -> SetModel:
    """The model in a file or in a run's folder, in eval mode and in the dtype it was saved in.

    No code in the file runs, and torch's random state is left alone.
    """
    path = Path(path)
    if path.is_dir():
        path = path / MODEL_FILE
    if not path.is_file():
        raise FileNotFoundError(f"no model file at {path}: a finished run writes DIR/{MODEL_FILE}")
    header, weights = _read(path)
    if header["config"].get("name") == "pointnet2_lite":
        header["config"].setdefault("detail_channels", [])  # A file without it has no such branch.
    try:
        _check_fit(header["config"], weights)
    except ValueError as error:
        raise ValueError(
            f"{path} was written by pyg-sets {header['written_by']}: {error}"
        ) from None
    with torch.random.fork_rng(devices=[]):
        model = create_model(**header["config"])
    dtypes = {tensor.dtype for tensor in weights.values() if tensor.is_floating_point()}
    if len(dtypes) == 1:  # Buffers that are not saved follow the weights.
        model.to(dtypes.pop())
    model.load_state_dict(weights, assign=True)
    model.metadata = header["metadata"]
    return model.to(device).eval()


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary file that replaces ``path`` once written, so that no reader sees a part of it."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"expected the name of a file to write, but {path} is a folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise ValueError(f"{path} holds tensors, but pyg_sets.save did not write it")
            # Cloned, or the model would keep the file mapped.
            weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        header = json.loads(text)
        if header["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {header['format_version']}, but pyg-sets "
                f"{__version__} reads up to {FORMAT_VERSION}: upgrade pyg-sets"
            )
        intact = header["checksum"] == _checksum(header, weights)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged or is not a model file ({error})") from None
    if not intact:
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    return header, weights


def _checksum(header: Mapping[str, Any], weights: Mapping[str, Tensor]) -> int:
    described = [header["written_by"], header["config"], header["metadata"]]
    total = zlib.crc32(json.dumps(described).encode())
    for name in sorted(weights):
        total = zlib.crc32(weights[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def _check_fit(config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> SetModel:
    """The model on the meta device, where a config that claims a huge one costs nothing."""
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            rebuilt = create_model(**config)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"its configuration builds no model ({error})") from None
    expected = rebuilt.state_dict()
    for name in sorted({*expected, *weights}):
        wanted, found = (
            list(tensors[name].shape) if name in tensors else "none"
            for tensors in (expected, weights)
        )
        if wanted != found:
            raise ValueError(f"{name} has shape {found}, but its configuration gives {wanted}")
    return rebuilt
