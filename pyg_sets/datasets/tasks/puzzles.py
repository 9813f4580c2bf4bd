"""Tasks with one right answer. :class:`GeneratedTask` describes the arguments that they share."""

import math

import numpy as np

from pyg_sets.data import SetLayout
from pyg_sets.datasets.tasks.base import Arrays, GeneratedTask, Sizes, Transform, check_count


class Outlines(GeneratedTask):
    """Is it a circle, a square or a triangle? ``pos`` has noisy points of the outline.

    Each outline is centred on the origin and turned by any angle. Its corners lie at a distance
    that is log-uniform within ``scale``, and ``noise`` is the points' deviation as a share of that.

    >>> Outlines(100, sizes=20).batch([0, 1])
    DataBatch(y=[2], pos=[40, 2], batch=[40], ptr=[3])
    """

    class_names = ("circle", "square", "triangle")
    in_channels, out_channels = 2, 3

    def __init__(
        self,
        num_sets: int,
        *,
        sizes: Sizes = (15, 24),
        scale: tuple[float, float] = (0.1, 1.0),
        noise: float = 0.03,
        seed: int | None = 0,
        transform: Transform = None,
    ) -> None:
        if not 0 < scale[0] <= scale[1] < math.inf:
            raise ValueError(f"scale must be (low, high) with 0 < low <= high, got {scale}")
        self.scale, self.noise = scale, _checked_noise(noise)
        super().__init__(num_sets, sizes, seed, transform)

    def draw(self, random: np.random.Generator, sets: SetLayout) -> tuple[Arrays, Arrays]:
        owner, y = sets.batch.numpy(), random.integers(3, size=sets.num_sets)
        # Points are complex numbers, a uniform share of the way round.
        way, corners = random.random(len(owner)), np.where(y == 1, 4, 3)[owner]
        side, along = np.divmod(way * corners, 1)
        step = 2j * np.pi / corners
        polygon = np.exp(side * step) * (1 - along + along * np.exp(step))
        points = np.where(y[owner] == 0, np.exp(2j * np.pi * way), polygon)
        points += random.normal(0, self.noise, (len(owner), 2)) @ [1, 1j]
        size = random.uniform(math.log(self.scale[0]), math.log(self.scale[1]), sets.num_sets)
        points *= np.exp(size + 2j * np.pi * random.random(sets.num_sets))[owner]
        return {"pos": np.column_stack([points.real, points.imag])}, {"y": y}


class Maximum(GeneratedTask):
    """What is the largest? ``x`` has whole numbers from 1 to under ``below``, and ``y`` the answer.

    Both are unscaled floats, as in Lee et al. (2019).

    >>> data = Maximum(100)[0]
    >>> bool(data.y == data.x.max())
    True
    """

    in_channels, out_channels = 1, 1

    def __init__(
        self,
        num_sets: int,
        *,
        sizes: Sizes = (1, 10),
        below: int = 100,
        seed: int | None = 0,
        transform: Transform = None,
    ) -> None:
        check_count("below", below, 2)
        self.below = below
        super().__init__(num_sets, sizes, seed, transform)

    def draw(self, random: np.random.Generator, sets: SetLayout) -> tuple[Arrays, Arrays]:
        x = random.integers(1, self.below, (sets.num_elements, 1)).astype(float)
        return {"x": x}, {"y": np.maximum.reduceat(x, sets.host_ptr[:-1])}


class OddOneOut(GeneratedTask):
    """Which element does not belong? ``y`` is 1 for that one and 0 for the others.

    Every value of ``x`` is uniform in ±1, plus ``noise``. In ``shared`` of the ``channels``, which
    each set picks anew, all elements have the same value but the odd one, which is 0.5 or more
    away. Taken alone, the odd element is distributed as any other.

    >>> int(OddOneOut(100)[0].y.sum())
    1
    """

    class_names = ("belongs", "odd")
    level, out_channels, smallest_set = "element", 2, 3

    def __init__(
        self,
        num_sets: int,
        *,
        sizes: Sizes = (8, 16),
        channels: int = 6,
        shared: int = 2,
        noise: float = 0.05,
        seed: int | None = 0,
        transform: Transform = None,
    ) -> None:
        check_count("shared", shared, 1)
        check_count("channels", channels, shared)
        self.in_channels, self.shared, self.noise = channels, shared, _checked_noise(noise)
        super().__init__(num_sets, sizes, seed, transform)

    def draw(self, random: np.random.Generator, sets: SetLayout) -> tuple[Arrays, Arrays]:
        owner, shape = sets.batch.numpy(), (sets.num_sets, self.in_channels)
        odd = _shuffled_ranks(random, sets) == 0
        agreed = random.uniform(0, 2, shape)[owner]
        agreed[odd] += random.uniform(0.5, 1.5, shape)
        shared = _permutations(random, *shape) < self.shared
        x = np.where(shared[owner], agreed % 2 - 1, random.uniform(-1, 1, agreed.shape))
        return {"x": x + random.normal(0, self.noise, x.shape), "y": odd}, {}


class RelationalQuestions(GeneratedTask):
    """What shape is the object nearest to, or farthest from, the one of a given colour?

    These are two of the questions of Sort-of-CLEVR (Santoro et al., 2017), on objects in place of
    pictures. ``pos`` is uniform in ±1. ``x`` has the colour (one of six) and then the shape, both
    one-hot. ``condition`` has the named colour and then nearest or farthest, both one-hot. Colours
    repeat only in sets of more than six, and the named one never does.

    >>> RelationalQuestions(100)[0]
    Data(x=[6, 8], y=[1], pos=[6, 2], condition=[1, 8])
    """

    class_names = ("circle", "square")
    colours = 6
    in_channels, out_channels, condition_channels = 2 + colours + 2, 2, colours + 2
    smallest_set = 2

    def __init__(
        self, num_sets: int, *, sizes: Sizes = 6, seed: int | None = 0, transform: Transform = None
    ) -> None:
        super().__init__(num_sets, sizes, seed, transform)

    def draw(self, random: np.random.Generator, sets: SetLayout) -> tuple[Arrays, Arrays]:
        owner, rank = sets.batch.numpy(), _shuffled_ranks(random, sets)
        named, palette = rank == 0, _permutations(random, sets.num_sets, self.colours)
        colour = palette[owner, np.where(named, 0, 1 + rank % (self.colours - 1))]
        shape = random.integers(2, size=len(owner))
        pos = random.uniform(-1, 1, (len(owner), 2)).astype(np.float32)
        farthest = random.integers(2, size=sets.num_sets)

        distance = np.linalg.norm(pos - pos[named][owner], axis=1)
        cost = np.where(named, np.inf, np.where(farthest[owner], -distance, distance))
        answer = np.lexsort((cost, owner))[sets.host_ptr[:-1]]
        colours, either = np.eye(self.colours, dtype=np.float32), np.eye(2, dtype=np.float32)
        x = np.hstack([colours[colour], either[shape]])
        condition = np.hstack([colours[colour[named]], either[farthest]])
        return {"pos": pos, "x": x}, {"condition": condition, "y": shape[answer]}


def _checked_noise(noise: float) -> float:
    if not 0 <= noise < math.inf:
        raise ValueError(f"noise must be a number of 0 or more, got {noise}")
    return noise


def _permutations(random: np.random.Generator, count: int, length: int) -> np.ndarray:
    return random.permuted(np.tile(np.arange(length), (count, 1)), axis=1)


def _shuffled_ranks(random: np.random.Generator, sets: SetLayout) -> np.ndarray:
    """For the rows of each set, the numbers below its size in a random order."""
    owner = sets.batch.numpy()
    return np.lexsort((random.random(len(owner)), owner)) - sets.host_ptr[owner]
