"""Generated 3-D shapes, for trying the library without any data."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from pyg_sets.datasets.cloud import Cloud
from pyg_sets.datasets.layouts import Item, Layout

NAME = "generated shapes"
NUM_POINTS = 512
PER_CLASS = {"train": 120, "test": 40}

Draw = Callable[..., float]
Surface = np.ndarray
"""A grid of vertices ``[rows, columns, 3]``."""


def _lathe(profile: list[tuple[float, float]], sides: int = 12) -> Surface:
    """The (radius, height) profile turned about the upright axis."""
    angle = np.linspace(0, 2 * np.pi, sides + 1) + np.pi / 4
    radius, height = np.array(profile).T[:, :, None]
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), height + 0 * angle], axis=2)


def _block(x: float, y: float, low: float, high: float, sides: int = 4) -> Surface:
    """A closed box or cylinder that reaches ``x`` and ``y`` from the axis."""
    radius = 2**0.5 if sides == 4 else 1
    return _lathe([(0, low), (radius, low), (radius, high), (0, high)], sides) * [x, y, 1]


def _legs(x: float, y: float, height: float, u: Draw) -> list[Surface]:
    width = u(0.025, 0.06)
    leg = _block(width, width, 0, height)
    return [leg + np.array([0.85 * i * x, 0.85 * j * y, 0]) for i in (-1, 1) for j in (-1, 1)]


def _handle(radius: float, height: float, size: float) -> Surface:
    tube = [(size + 0.04 * np.cos(a), 0.04 * np.sin(a)) for a in np.linspace(0, 2 * np.pi, 5)]
    half = _lathe(tube, 16)[:, [14, 15, 0, 1, 2, 3, 4, 5, 6]]
    return half[..., [1, 2, 0]] + [radius, 0, height]


def _table(u: Draw) -> list[Surface]:
    x, y, top = u(0.5, 1), u(0.4, 0.6), u(0.5, 0.9)
    return [_block(x, y, top, top + u(0.03, 0.1), 4 if u() < 0.7 else 12), *_legs(x, y, top, u)]


def _stool(u: Draw) -> list[Surface]:
    x, top = u(0.25, 0.45), u(0.6, 1.1)
    return [_block(x, x, top, top + u(0.04, 0.12), 4 if u() < 0.5 else 12), *_legs(x, x, top, u)]


def _seat(x: float, y: float, top: float, back: float, u: Draw) -> list[Surface]:
    rest = _block(x, u(0.02, 0.05), top, top + back) + np.array([0, y, 0])
    return [_block(x, y, top - u(0.04, 0.12), top), rest, *_legs(x, y, top, u)]


def _chair(u: Draw) -> list[Surface]:
    return _seat(u(0.28, 0.45), u(0.28, 0.4), u(0.5, 0.8), u(0.25, 0.9), u)


def _bench(u: Draw) -> list[Surface]:
    return _seat(u(0.5, 1.1), u(0.25, 0.4), u(0.4, 0.65), u(0.15, 0.6), u)


def _cup(u: Draw) -> list[Surface]:
    radius = u(0.3, 0.5)
    return [_lathe([(0, 0), (radius * u(0.65, 1), 0), (radius, u(0.7, 1.2))])]


def _mug(u: Draw) -> list[Surface]:
    (cup,) = _cup(u)
    radius, height = np.linalg.norm(cup[1:, 0, :2], axis=1).mean(), cup[2, 0, 2]
    return [cup, _handle(radius, height / 2, height * u(0.22, 0.35))]


def _bottle(u: Draw) -> list[Surface]:
    radius, neck, shoulder = u(0.2, 0.38), u(0.06, 0.13), u(0.6, 1.1)
    top = shoulder + u(0.1, 0.4)
    body = [(0, 0), (radius, 0), (radius, shoulder)]
    return [_lathe([*body, (neck, top), (neck, top + u(0.1, 0.4))])]


def _vase(u: Draw) -> list[Surface]:
    belly, neck, height = u(0.28, 0.5), u(0.1, 0.25), u(1, 1.6)
    body = [(0, 0), (belly * u(0.4, 0.9), 0), (belly, height * u(0.25, 0.55))]
    return [_lathe([*body, (neck, height * 0.85), (neck * u(1, 1.9), height)])]


def _lamp(u: Draw) -> list[Surface]:
    foot, shade, height = u(0.15, 0.35), u(0.3, 0.5), u(0.5, 1.2)
    stem = [(0, 0), (foot, 0), (0.04, u(0.03, 0.2)), (0.04, height)]
    return [_lathe(stem), _lathe([(shade, height), (shade * u(0.3, 1), height + u(0.3, 0.55))])]


def _goblet(u: Draw) -> list[Surface]:
    foot, bowl, height = u(0.2, 0.35), u(0.25, 0.45), u(0.35, 0.8)
    stem = [(0, 0), (foot, 0), (0.04, u(0.03, 0.15)), (0.04, height)]
    return [
        _lathe([*stem, (bowl, height + u(0.1, 0.3)), (bowl * u(0.8, 1.2), height + u(0.4, 0.7))])
    ]


_SHAPES = (_bench, _bottle, _chair, _cup, _goblet, _lamp, _mug, _stool, _table, _vase)


def _scan(shape: Callable[[Draw], list[Surface]], seed: list[int], num_points: int) -> Cloud:
    """A shape as a scanner might see it: turned, tilted, partly hidden, noisy, with strays."""
    random = np.random.RandomState(seed)
    surfaces, faces, start = shape(random.uniform), [], 0
    for surface in surfaces:
        grid = start + np.arange(surface.size // 3).reshape(surface.shape[:2])
        a, b, c, d = grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]
        faces.append(np.stack([a, b, c, a, c, d], axis=2).reshape(-1, 3))
        start += grid.size
    vertices = np.concatenate([surface.reshape(-1, 3) for surface in surfaces])
    pos = Cloud(vertices, np.concatenate(faces)).sampled(num_points * 5 // 4 + 1, False).pos

    blocked = np.linalg.norm(pos - pos[random.randint(len(pos))], axis=1).argsort()
    pos = pos[np.sort(blocked[-num_points:])]
    for (i, j), angle in (((0, 1), random.uniform(0, 2 * np.pi)), ((1, 2), random.normal(0, 0.1))):
        turned = (pos[:, i] + 1j * pos[:, j]) * np.exp(1j * angle)
        pos[:, i], pos[:, j] = turned.real, turned.imag
    strays = num_points // 100
    pos[:strays] = random.uniform(pos.min(0), pos.max(0), (strays, 3))
    return Cloud(pos + random.normal(0, 0.012, pos.shape))


def _items(num_points: int) -> Iterator[Item]:
    for label, shape in enumerate(_SHAPES):
        name = shape.__name__.lstrip("_")
        for number, (split, count) in enumerate(PER_CLASS.items()):
            for i in range(count):
                load = partial(_scan, shape, [label, number, i], num_points)
                yield Item(f"generated/{name}/{split}/{i:03}", load, name, split)


def generated_layout(num_points: int) -> Layout:
    """Ten classes of furniture and vessels, several of which differ only in a detail."""
    return Layout(list(_items(num_points)), {"task": "classification"})
