"""Sampling and neighbour searches, through the public functions.

Peers that are not installed are left out: torch-cluster, torch-quickfps, fpsample and SciPy.
They start, break ties and fill a capped ball in other ways, so the checks compare distances.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Case, Inputs, close, installed
from benchmarks.peers import Searches
from pyg_sets.data.layout import SetLayout
from pyg_sets.ops import geometry


def cpu_peer(name: str, pos: Tensor) -> Any:
    return installed(name) if pos.is_cpu else None


def load(inputs: Inputs, kind: str | int) -> tuple[Tensor, SetLayout, Tensor | None]:
    """Points, their layout and ``batch``: sets of a kind of sizes, or one cloud of a size."""
    if isinstance(kind, int):
        pos = inputs.scene(kind)
        return pos, SetLayout.of(pos), None
    sets = SetLayout.from_sizes(inputs.sizes(kind), inputs.device)
    pos = inputs.clouds(-(-sets.num_elements // 1024)).flatten(0, 1)[: sets.num_elements]
    return pos, sets, sets.batch if sets.num_sets > 1 else None


def dense_fps(clouds: Tensor, count: int) -> Tensor:
    gaps = torch.full_like(clouds[:, :, 0], torch.inf)
    which = torch.arange(len(clouds), device=clouds.device)
    chosen = [torch.zeros_like(which)]
    for _ in range(count - 1):
        gaps = gaps.minimum((clouds - clouds[which, chosen[-1], None]).square().sum(2))
        chosen.append(gaps.argmax(1))
    return torch.stack(chosen, 1)


def fps(inputs: Inputs, kind: str | int, num_samples: int | None = None) -> Case:
    pos, sets, batch = load(inputs, kind)
    samples = geometry.sample_sizes(sets, None if num_samples else 0.5, num_samples)
    clouds = pos.view(sets.num_sets, -1, 3) if sets.equal_size else None
    count, large = samples.max_size, sets.max_size > 10_000
    peers: dict[str, Callable[[], Any]] = {}
    if not large and (cluster := cpu_peer("torch_cluster", pos)):
        peers["torch-cluster"] = lambda: cluster.fps(pos, batch, 0.5)
    if clouds is not None and not pos.is_cpu:
        peers["dense torch"] = lambda: dense_fps(clouds, count)
        if installed("torch_fps"):
            peers["torch-fps"] = lambda: Searches.sample(clouds, count)
    depths = (7, 9) if large else (3, 5) if sets.max_size >= 1024 else (1,)
    for depth in depths if clouds is not None else ():
        if quick := cpu_peer("torch_quickfps", pos):
            peers[f"torch-quickfps, h={depth}"] = partial(quick.sample_idx, clouds, count, h=depth)
        if sample := cpu_peer("fpsample", pos):
            one = partial(sample.bucket_fps_kdline_sampling, n_samples=count, h=depth)
            peers[f"fpsample, h={depth}"] = lambda one=one: np.stack([*map(one, clouds.numpy())])

    def spacing(rows: Any) -> Tensor:
        """The mean distance from a set's last sample to the nearest of its others."""
        rows = torch.as_tensor(np.asarray(rows, np.int64) if pos.is_cpu else rows)
        points = pos[rows + sets.ptr[:-1, None] if rows.dim() == 2 else rows].view(-1, 3)
        gaps = [torch.cdist(p[-1:], p[:-1]) for p in points.split(samples.host_sizes.tolist())]
        return torch.stack([gap.min() for gap in gaps if gap.numel()]).mean()

    return Case(
        lambda: geometry.fps(pos, batch, num_samples=num_samples),
        peers,
        lambda ours, theirs: close(
            spacing(ours), spacing(theirs), 0.03 if sets.min_size > 999 else 0.3
        ),
    )


def scipy_table(spatial: Any, clouds: list, centres: list, k: int, r: float = np.inf) -> Tensor:
    """Its table, left as it comes, with -1 in unused slots."""
    tables, start = [], 0
    for cloud, queries in zip(clouds, centres, strict=True):
        tree = spatial.KDTree(cloud, balanced_tree=False, compact_nodes=False)
        workers = torch.get_num_threads() if len(queries) > 256 else 1
        rows = tree.query(queries, k, distance_upper_bound=r, workers=workers)[1]
        tables.append(np.where(rows < len(cloud), rows + start, -1))
        start += len(cloud)
    return torch.from_numpy(np.concatenate(tables) if len(tables) > 1 else tables[0])


def dense_table(clouds: Tensor, centres: Tensor, k: int, r: float = np.inf) -> Tensor:
    distances, rows = torch.cdist(centres, clouds).topk(k, largest=False)
    starts = torch.arange(len(clouds), device=clouds.device)[:, None, None] * clouds.size(1)
    return torch.where(distances < r, rows + starts, -1).flatten(0, 1)


def search(inputs: Inputs, kind: str | int, k: int, r: float | None = None) -> Case:
    """Half of each set are centres, or a tenth of a large cloud."""
    pos, sets, batch = load(inputs, kind)
    rows = torch.arange(0, len(pos), 10 if isinstance(kind, int) else 2, device=pos.device)
    centres, centre_batch = pos[rows], None if batch is None else batch[rows]
    centre_sets = SetLayout.of(centres, centre_batch)
    limit = {} if r is None else {"r": r}

    def call(library: Any) -> Tensor:
        if r is None:
            return library.knn(pos, centres, k, batch, centre_batch)
        return library.radius(pos, centres, r, batch, centre_batch, max_num_neighbors=k)

    peers: dict[str, Callable[[], Any]] = {}
    if cluster := installed("torch_cluster"):
        peers["torch-cluster"] = partial(call, cluster)
    if spatial := cpu_peer("scipy.spatial", pos):
        parts = [
            np.split(points.numpy(), layout.host_ptr[1:-1])
            for points, layout in ((pos, sets), (centres, centre_sets))
        ]
        peers["SciPy"] = partial(scipy_table, spatial, *parts, k, **limit)
    if sets.equal_size and k <= sets.equal_size <= 10_000:
        dense = pos.view(sets.num_sets, -1, 3), centres.view(sets.num_sets, -1, 3)
        peers["dense torch"] = partial(dense_table, *dense, k, **limit)
        if inputs.compiled:
            peers["dense torch, compiled"] = partial(torch.compile(dense_table), *dense, k, **limit)

    def summary(found: Tensor) -> Tensor:
        """Per centre: the number in its ball, or the total distance to its nearest."""
        if found.size(0) != 2:
            centre, slot = (found >= 0).nonzero(as_tuple=True)
            found = torch.stack([centre, found[centre, slot]])
        lengths = (centres[found[0]] - pos[found[1]]).norm(dim=1)
        values = lengths if r is None else (lengths < 1.001 * r).float()
        return centres.new_zeros(len(centres)).index_add_(0, found[0], values)

    def check(ours: Tensor, theirs: Tensor) -> None:
        # Points on a ball's edge go either way.
        ours, theirs = summary(ours), summary(theirs)
        assert (ours - theirs).abs().sum() <= 2e-3 * theirs.sum()

    return Case(partial(call, geometry), peers, check)


def graph(inputs: Inputs, kind: str, k: int, r: float | None = None) -> Case:
    pos, _, batch = load(inputs, kind)

    def call(library: Any) -> Tensor:
        if r is None:
            return library.knn_graph(pos, k, batch)
        return library.radius_graph(pos, r, batch, max_num_neighbors=k)

    def check(ours: Tensor, theirs: Tensor) -> None:
        # The peer can exceed the cap by one.
        close(*(edges[1].bincount().clamp(max=k).sum() for edges in (ours, theirs)), 2e-3)

    cluster = installed("torch_cluster")
    peers = {"torch-cluster": partial(call, cluster)} if cluster else {}
    return Case(partial(call, geometry), peers, check)


def interpolation(inputs: Inputs, channels: int = 128) -> Case:
    clouds = inputs.clouds()
    clouds = clouds + 1e-4 * torch.randn_like(clouds)  # Ties would go either way.
    sources = clouds[:, ::4].contiguous()
    x = torch.randn(*sources.shape[:2], channels, device=clouds.device, requires_grad=True)
    which = torch.arange(len(clouds), device=clouds.device)
    batches = which.repeat_interleave(sources.size(1)), which.repeat_interleave(clouds.size(1))
    upstream = torch.randn(len(batches[1]), channels, device=clouds.device)

    def ours() -> Tensor:
        flat = (tensor.flatten(0, 1) for tensor in (x, sources, clouds))
        return geometry.knn_interpolate(*flat, *batches)

    def dense() -> Tensor:
        distances, rows = torch.cdist(clouds, sources).topk(3, largest=False)
        weights = distances.square().clamp(min=1e-16).reciprocal()
        weights = weights / weights.sum(2, keepdim=True)
        return (x[which[:, None, None], rows] * weights[..., None]).sum(2).flatten(0, 1)

    def step(forward: Callable[[], Tensor]) -> Tensor:
        return torch.autograd.grad(forward(), x, upstream)[0]

    def check(ours: Tensor, theirs: Tensor) -> None:
        assert (ours - theirs).abs().mean() < 1e-2 * theirs.abs().mean()

    return Case(partial(step, ours), {"dense torch": partial(step, dense)}, check)


SETS = {
    "32 × 1,024": "equal",
    "one set of 50": "one small",
    "4,000 sets of 2 to 30": "tiny",
    "heavy-tailed sizes": "heavy-tailed",
}
LARGE = {"200,000": 200_000, "a million": 1_000_000}

CASES = {
    **{f"`fps`, half of {name}": partial(fps, kind=kind) for name, kind in SETS.items()},
    **{
        f"`fps`, 10,000 of {name}": partial(fps, kind=size, num_samples=10_000)
        for name, size in LARGE.items()
    },
    **{
        f"`radius`, r 0.2, cap 32, {name}": partial(search, kind=kind, k=32, r=0.2)
        for name, kind in (SETS | LARGE).items()
    },
    **{
        f"`knn`, k 16, {name}": partial(search, kind=kind, k=16)
        for name, kind in (SETS | LARGE).items()
    },
    **{
        f"`{function}`, {name}": partial(graph, kind=SETS[name], k=k, r=r)
        for function, k, r in (("radius_graph", 32, 0.2), ("knn_graph", 16, None))
        for name in ("32 × 1,024", "one set of 50")
    },
    "`knn_interpolate`, 128 channels": interpolation,
}
