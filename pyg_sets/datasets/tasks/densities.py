"""Tasks whose sets are samples, and whose answer is the distribution behind each."""

import math

import numpy as np
from torch import Tensor

from pyg_sets import ops
from pyg_sets.data import SetLayout, Sets
from pyg_sets.datasets.tasks.base import Arrays, GeneratedTask, Sizes, Transform, check_count
from pyg_sets.ops.library import at_least_float32


class GaussianMixtures(GeneratedTask):
    """Amortised clustering (Lee et al., 2019): which mixture of Gaussians gave these 2-D points?

    Means are uniform in ±``extent``, weights are uniform over the simplex, and every deviation is
    ``std``. Besides ``pos``, a set has the truth: each point's component as ``y``, and ``logits``,
    ``means`` and ``stds`` as :func:`mixture_log_likelihood` takes them. That function is the score.
    Components come in no order, so ``y`` is no class to train on. ``out_channels`` counts a
    mixture's parameters, and :class:`GeneratedTask` describes the other arguments.

    >>> GaussianMixtures(10, sizes=100)[0]
    Data(y=[100], pos=[100, 2], logits=[1, 4], means=[1, 4, 2], stds=[1, 4, 2])
    """

    in_channels = 2

    def __init__(
        self,
        num_sets: int,
        *,
        sizes: Sizes = (100, 500),
        components: int = 4,
        extent: float = 4.0,
        std: float = 0.3,
        seed: int | None = 0,
        transform: Transform = None,
    ) -> None:
        check_count("components", components, 1)
        if not (0 <= extent < math.inf and 0 < std < math.inf):
            raise ValueError(f"extent must be 0 or more and std above 0, got {extent} and {std}")
        self.components, self.extent, self.std = components, extent, std
        self.out_channels = 5 * components
        super().__init__(num_sets, sizes, seed, transform)

    def draw(self, random: np.random.Generator, sets: SetLayout) -> tuple[Arrays, Arrays]:
        owner = sets.batch.numpy()
        weights = random.dirichlet(np.ones(self.components), sets.num_sets)
        means = random.uniform(-self.extent, self.extent, (*weights.shape, 2))
        y = (random.random((len(owner), 1)) > weights.cumsum(1)[owner, :-1]).sum(1)
        truth = {"logits": np.log(weights), "means": means, "stds": np.full_like(means, self.std)}
        return {"pos": random.normal(means[owner, y], self.std), "y": y}, truth


def mixture_log_likelihood(
    pos: Tensor,
    batch: Sets = None,
    *,
    logits: Tensor,
    means: Tensor,
    stds: Tensor,
    ptr: Tensor | None = None,
) -> Tensor:
    r"""Each set's log-likelihood per point under its own mixture of axis-aligned Gaussians.

    .. math:: \frac1n \sum_i \log \sum_k \operatorname{softmax}_k(l) \, N(x_i; \mu_k, \sigma_k^2)

    ``logits`` is ``[sets, components]``; ``means`` and ``stds`` are ``[sets, components,
    channels]``. An empty set gives 0.

    >>> one = torch.ones(1, 1, 1)
    >>> mixture_log_likelihood(torch.ones(3, 1), logits=one[0], means=one, stds=one)
    tensor([-0.9189])
    """
    shape = (*logits.shape, *pos.shape[1:])
    if pos.dim() != 2 or logits.dim() != 2 or means.shape != shape or stds.shape != shape:
        found = [list(tensor.shape) for tensor in (pos, logits, means, stds)]
        raise ValueError(
            "expected pos [points, channels], logits [sets, components], and means and stds "
            f"[sets, components, channels], got {found}"
        )
    sets = SetLayout.of(pos, batch, ptr, len(logits))
    logits, means, stds = map(at_least_float32, (logits, means, stds))
    peaks = logits.log_softmax(1) - (stds.log() + math.log(2 * math.pi) / 2).sum(2)
    offsets = (pos.unsqueeze(1) - ops.broadcast(means, sets)) / ops.broadcast(stds, sets)
    densities = ops.broadcast(peaks, sets) - offsets.square().sum(2) / 2
    return ops.pool(densities.logsumexp(1), sets, "mean")


class DistributionFamilies(GeneratedTask):
    """Which of four families gave these numbers? The task of Edwards and Storkey (2017).

    Each set's ``mean`` is uniform in ±1 and its ``variance`` from 0.5 to 2, so neither tells the
    family. :class:`GeneratedTask` describes the arguments.

    >>> DistributionFamilies(10)[0]
    Data(x=[200, 1], y=[1], mean=[1], variance=[1])
    """

    class_names = ("exponential", "gaussian", "laplace", "uniform")
    in_channels, out_channels = 1, 4

    def __init__(
        self,
        num_sets: int,
        *,
        sizes: Sizes = 200,
        seed: int | None = 0,
        transform: Transform = None,
    ) -> None:
        super().__init__(num_sets, sizes, seed, transform)

    def draw(self, random: np.random.Generator, sets: SetLayout) -> tuple[Arrays, Arrays]:
        owner, y = sets.batch.numpy(), random.integers(4, size=sets.num_sets)
        mean, variance = random.uniform(-1, 1, len(y)), random.uniform(0.5, 2, len(y))
        standardised = [
            random.exponential(size=len(owner)) - 1,
            random.normal(size=len(owner)),
            random.laplace(0, 0.5**0.5, len(owner)),
            random.uniform(-(3**0.5), 3**0.5, len(owner)),
        ]
        x = mean[owner] + np.sqrt(variance)[owner] * np.choose(y[owner], standardised)
        return {"x": x[:, None]}, {"y": y, "mean": mean, "variance": variance}
