"""Which device and how many processes."""

import os
from typing import Any

import torch


def pick_device(device: torch.device | str = "auto") -> torch.device:
    """``device``, checked; for ``"auto"``, a CUDA card if there is one and else the CPU."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda", "mps"):
        raise ValueError(f"device must be auto, cpu, cuda, cuda:N or mps, got {device!r}")
    count = torch.get_device_module(chosen).device_count()
    if (chosen.index or 0) >= count:
        raise ValueError(f"device {chosen} was asked for, but torch finds {count} of that kind")
    return chosen


def placement(device: torch.device, processes: int | None) -> dict[str, Any]:
    """The ``Trainer`` arguments for ``processes`` on this host, or for those of ``torchrun``."""
    local, hosts = 1 if processes is None else processes, 1
    if "LOCAL_WORLD_SIZE" in os.environ:
        local = int(os.environ["LOCAL_WORLD_SIZE"])
        hosts = int(os.environ["WORLD_SIZE"]) // local
        if processes not in (None, local):
            raise ValueError(
                f"torchrun started {local} processes here, but {processes} were asked for"
            )
    if local < 1:
        raise ValueError(f"processes must be at least 1, got {local}")
    if device.type == "cuda" and local > torch.cuda.device_count():
        raise ValueError(f"{local} processes need as many cards, got {torch.cuda.device_count()}")
    if device.index is not None and local > 1:
        raise ValueError(f"{local} processes cannot share {device}: set CUDA_VISIBLE_DEVICES")
    return {
        "accelerator": device.type,
        "devices": [device.index] if device.type == "cuda" and device.index else local,
        "num_nodes": hosts,
        "strategy": "ddp" if local * hosts > 1 else "auto",
    }


def is_first_process() -> bool:
    """Whether this process is the one that writes and prints, also before the others join it."""
    names = ("RANK", "LOCAL_RANK", "NODE_RANK")
    return all(os.environ.get(name, "0") == "0" for name in names)
