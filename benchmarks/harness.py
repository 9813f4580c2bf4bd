"""Time our code and its peers in turn, in one process, after checking that they agree.

A benchmark module has ``CASES``, a dict from a row's name to a function that takes
:class:`Inputs` and returns a :class:`Case`.
"""

import ctypes
import gc
import random
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyg_sets.ops import linear_max
from pyg_sets.ops.cpu import buffers


@dataclass
class Inputs:
    """Clouds, the sizes of ragged batches, and what a case needs to know of the run."""

    folder: Path | None
    device: torch.device
    compiled: bool = False

    @cached_property
    def _files(self) -> list[Path]:
        files = sorted(self.folder.glob("*/test/*.npy"))
        if not files:
            raise FileNotFoundError(f"found no <class>/test/*.npy under {self.folder}")
        return [files[i] for i in np.random.default_rng(0).permutation(len(files))]

    def clouds(self, count: int = 32, points: int = 1024) -> torch.Tensor:
        """``[count, points, 3]``: real clouds or, without a folder, random ellipsoids."""
        if self.folder is None:
            sphere = torch.nn.functional.normalize(torch.randn(count, points, 3), dim=2)
            return (sphere * (0.3 + 0.7 * torch.rand(count, 1, 3))).to(self.device)
        arrays = [np.load(path)[:points, :3] for path in self._files[:count]]
        return torch.from_numpy(np.stack(arrays)).float().to(self.device)

    def scene(self, points: int) -> torch.Tensor:
        """One large cloud: objects side by side on a square floor."""
        clouds = self.clouds(-(-points // 1024))
        side = int(len(clouds) ** 0.5) + 1
        place = torch.arange(len(clouds), device=self.device)
        shift = 1.5 * torch.stack([place % side, place // side, place * 0], dim=1)
        return (clouds + shift.unsqueeze(1)).flatten(0, 1)[:points]

    @staticmethod
    def sizes(kind: str) -> list[int]:
        """Set sizes: ``one small``, ``tiny``, ``heavy-tailed`` or ``equal``."""
        draw = np.random.default_rng(0)
        return {
            "one small": [50],
            "tiny": draw.integers(2, 31, 4000).tolist(),
            "heavy-tailed": np.exp(draw.uniform(np.log(2), np.log(2000), 96)).astype(int).tolist(),
            "equal": [1024] * 32,
        }[kind]


@dataclass
class Case:
    """One piece of work, done by us and by each peer.

    Attributes:
        ours: Does the work and returns its result.
        peers: The same for each peer. A name that ends in ``compiled`` has its own column.
        check: Given our result and a peer's, raises if they differ.
        flops: The floating-point operations that our form needs, if arithmetic bounds it.
        traffic: The bytes that it must read and write, if memory bounds it.
        captured: Our work again, replayed as CUDA graphs.
        in_process: Whether the work runs here, where its memory can be measured.
    """

    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    check: Callable[[Any, Any], None] | None = None
    flops: float = 0
    traffic: float = 0
    captured: Callable[[], Any] | None = None
    in_process: bool = True


@cache
def installed(name: str) -> Any:
    """A peer's module, or ``None``."""
    return import_module(name) if find_spec(name.split(".")[0]) else None


def close(ours: Any, theirs: Any, tolerance: float = 1e-3) -> None:
    """The default check: equal, relative to the largest value."""
    scale = float(theirs.detach().abs().max())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale)


def _seconds(work: Callable[[], Any], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def medians(works: dict[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """Median times of warmed-up work over 3 or more interleaved rounds, for about ``seconds``."""
    times = {name: [_seconds(work)] for name, work in works.items()}
    order, shuffle = list(works), random.Random(0).shuffle
    burst = 0.04 if torch.cuda.is_available() else 0.005  # A card works while Python runs ahead.
    end, rounds = time.perf_counter() + seconds, 1
    while rounds < 3 or (time.perf_counter() < end and rounds < 101):
        rounds += 1
        shuffle(order)
        for name in order:
            # Quick work runs in bursts. The first wakes the threads and fills the caches that
            # other work left idle, and is not timed.
            best = min(times[name])
            calls = max(int(burst / best), 1)
            if best < 0.02:
                _seconds(works[name], max(int(0.005 / best), 1))
            times[name].append(_seconds(works[name], calls))
    return {name: statistics.median(found) for name, found in times.items()}


def peak_bytes(work: Callable[[], Any], device: torch.device) -> int:
    """The most memory that ``work`` holds above the idle process (on the CPU: Linux with glibc)."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        idle = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - idle

    def high_water() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    buffers.release()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    idle = high_water()
    work()
    return high_water() - idle


def machine_rates(device: torch.device) -> tuple[float, float]:
    """The best FLOP/s that torch or our kernel reaches on a large product, and a copy's bytes/s."""
    a = torch.randn(2048, 2048, device=device)
    source = torch.ones(1 << 26, device=device)
    target = source.clone()
    works = {"torch": lambda: a @ a, "copy": lambda: target.copy_(source)}
    if device.type == "cpu":
        works["ours"] = lambda: linear_max(a.view(-1, 256), a[:, :256])
    best = {name: min(_seconds(work) for _ in range(8)) for name, work in works.items()}
    copy = best.pop("copy")
    return 2 * 2048**3 / min(best.values()), 2 * source.nbytes / copy


def measure(case: Case, device: torch.device, seconds: float) -> dict[str, Any]:
    """Check the outputs, which also warms everything up; then take times and peak memory."""
    result = case.ours()
    for peer in case.peers.values():
        (case.check or close)(result, peer())
    del result
    timed = {"ours": case.ours, **case.peers}
    if case.captured:
        timed["captured"] = case.captured
        for work in 4 * list(timed.values()):  # Graphs are recorded after a few calls.
            work()
        (case.check or close)(case.captured(), case.ours())
    times = medians(timed, seconds)
    eager = [name for name in case.peers if not name.endswith("compiled")]
    peer = min(eager, key=times.__getitem__, default=None)
    works = [case.ours] if peer is None else [case.ours, case.peers[peer]]
    return {
        "seconds": times,
        "peer": peer,
        "peaks": [peak_bytes(work, device) for work in works if case.in_process],
        "flops": case.flops,
        "traffic": case.traffic,
    }
