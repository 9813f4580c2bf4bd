"""The Neural Statistician (Edwards and Storkey, 2017)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Distribution, Normal, kl_divergence
from torch.nn.functional import softplus
from torch_geometric.data import Batch, Data
from torch_geometric.nn.inits import reset

from pyg_sets import ops
from pyg_sets.data import SetLayout, make_batch
from pyg_sets.models.base import SetModel
from pyg_sets.models.simple import Simple
from pyg_sets.nn.dense import SharedMLP, check_channels, join
from pyg_sets.ops.library import at_least_float32

_MIN_STD = 1e-3  # Without a floor, a channel that never varies has an unbounded likelihood.


class Elbo(NamedTuple):
    """The terms of the evidence lower bound, in nats, with one entry per set.

    Attributes:
        log_likelihood: Of the set's elements, given their latents and the context.
        context_kl: The divergence of the context's posterior from its prior.
        latent_kl: The same for the elements' latents, summed over elements and layers.
    """

    log_likelihood: Tensor
    context_kl: Tensor
    latent_kl: Tensor

    @property
    def total(self) -> Tensor:
        """The bound on each set's log-likelihood."""
        return self.log_likelihood - self.context_kl - self.latent_kl


class NeuralStatistician(nn.Module):
    r"""A variational autoencoder of sets: a context :math:`c` per set, and latents per element.

    .. math:: p(X) = \int N(c; 0, I) \prod_i \int p(x_i | z_i^{1..L}, c)
        \prod_l p(z_i^l | z_i^{l-1}, c) \, dz_i \, dc

    Each element's posterior is :math:`\prod_l q(z^l | z^{l-1}, x, c)`. For :math:`q(c | X)` the
    statistic network gives a value :math:`m` and a precision :math:`\lambda` per element, which
    update the prior as :math:`n` measurements would: the precision is :math:`1 + n\lambda` and the
    mean :math:`m \, n\lambda / (1 + n\lambda)`. So larger sets are surer, and an empty one has the
    prior. Standardise the elements first.

    ``model(data)`` is :meth:`embed`, which draws nothing at random. :meth:`elbo` and
    :meth:`sample` do, in eval mode too.

    Args:
        in_channels: The width of ``pos``, ``normal`` and ``x`` together.
        context_channels: The width of :math:`c`.
        latent_channels: The width of each layer of latents, from the first drawn to the last.
        hidden_channels: The hidden widths of every network.
        likelihood: ``"gaussian"``, or ``"bernoulli"`` for values from 0 to 1.
        act: The activation of every network.
        statistic: A model with ``2 * context_channels`` outputs per set, in place of an MLP, a
            mean and an MLP.

    >>> from pyg_sets.data import from_list
    >>> data = from_list([torch.randn(50, 2), torch.randn(7, 2)])
    >>> model = NeuralStatistician(2, context_channels=3)
    >>> (-model.elbo(data).total.mean()).backward()
    >>> model.embed(data).shape, model.sample(data, 10).x.shape
    (torch.Size([2, 3]), torch.Size([20, 2]))
    """

    def __init__(
        self,
        in_channels: int,
        *,
        context_channels: int = 16,
        latent_channels: Sequence[int] = (8,),
        hidden_channels: Sequence[int] = (64, 64),
        likelihood: str = "gaussian",
        act: str = "relu",
        statistic: SetModel | None = None,
    ) -> None:
        super().__init__()
        check_channels(in_channels=in_channels, context_channels=context_channels)
        if not latent_channels or not hidden_channels:
            raise ValueError("latent_channels and hidden_channels each need at least one width")
        if likelihood not in ("gaussian", "bernoulli"):
            raise ValueError(f"likelihood must be 'gaussian' or 'bernoulli', got {likelihood!r}")
        if statistic is None:
            statistic = Simple(
                in_channels,
                2 * context_channels,
                element_channels=hidden_channels,
                head_channels=hidden_channels,
                reduce="mean",
                act=act,
            )
        wanted = in_channels, 2 * context_channels, "set"
        if (found := (statistic.in_channels, statistic.out_channels, statistic.level)) != wanted:
            raise ValueError(
                f"statistic needs the in_channels, out_channels and level {wanted}, got {found}"
            )

        def network(own: int, out: int) -> SharedMLP:
            widths = [context_channels + own, *hidden_channels, out]
            return SharedMLP(widths, act=act, plain_last=True)

        self.in_channels = in_channels
        self.context_channels = context_channels
        self.likelihood = likelihood
        self.statistic = statistic
        shapes = list(zip([0, *latent_channels], latent_channels, strict=False))
        self.priors = nn.ModuleList(network(above, 2 * own) for above, own in shapes)
        self.posteriors = nn.ModuleList(
            network(above + in_channels, 2 * own) for above, own in shapes
        )
        outputs = in_channels * (2 if likelihood == "gaussian" else 1)
        self.decoder = network(sum(latent_channels), outputs)

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)

    def forward(self, data: Data) -> Tensor:
        return self.embed(data)

    def embed(self, data: Data) -> Tensor:
        """One vector per set: the mean of its context. An empty set gives 0."""
        return self.posterior(data).loc

    def posterior(self, data: Data) -> Normal:
        """:math:`q(c | X)`, of shape ``[sets, context_channels]``."""
        return self._posterior(*self.statistic.read(data))

    def elbo(self, data: Data) -> Elbo:
        """Each set's bound, from one draw of every latent. An empty set gives 0."""
        x, sets, condition = self.statistic.read(data)
        if self.likelihood == "bernoulli" and x.is_cpu and ((x < 0) | (x > 1)).any():
            raise ValueError(
                f"a Bernoulli likelihood needs values from 0 to 1, got {x.min()} to {x.max()}"
            )
        belief = self._posterior(x, sets, condition)
        context = belief.rsample().to(x.dtype)
        latents: list[Tensor] = []
        divergences = []
        for prior, posterior in zip(self.priors, self.posteriors, strict=True):
            p = _normal(_given(prior, context, sets, latents[-1:]))
            q = _normal(_given(posterior, context, sets, [*latents[-1:], x]))
            latents.append(q.rsample().to(x.dtype))
            divergences.append(kl_divergence(q, p))
        fit = self._observation(context, sets, latents).log_prob(at_least_float32(x))
        standard = Normal(belief.loc.new_zeros(()), belief.loc.new_ones(()), validate_args=False)
        return Elbo(
            ops.pool(fit.sum(1), sets, "sum"),
            kl_divergence(belief, standard).sum(1),
            ops.pool(join(*divergences).sum(1), sets, "sum"),
        )

    def sample(self, data: Data, num_samples: int) -> Batch:
        """For each set, ``num_samples`` new elements as ``x``, given the mean of its context."""
        return self.generate(self.embed(data), num_samples)

    @torch.no_grad()
    def generate(self, context: Tensor, num_samples: int) -> Batch:
        """A set for each row of ``context``. Standard normal rows give sets of new kinds."""
        check_channels(num_samples=num_samples)
        if context.shape[1:] != (self.context_channels,):
            raise ValueError(
                f"context must be [sets, {self.context_channels}], got {list(context.shape)}"
            )
        context = context.to(self.decoder[0].linear.weight.dtype)
        sets = SetLayout.equal(len(context), num_samples, context.device)
        latents: list[Tensor] = []
        for prior in self.priors:
            p = _normal(_given(prior, context, sets, latents[-1:]))
            latents.append(p.rsample().to(context.dtype))
        seen = self._observation(context, sets, latents)
        if isinstance(seen, Normal):
            return make_batch(sets, x=seen.rsample())
        # Unlike `sample`, this lets a NaN through.
        return make_batch(sets, x=(seen.mean - torch.rand_like(seen.mean)).ceil().abs())

    def _posterior(self, x: Tensor, sets: SetLayout, condition: Tensor | None) -> Normal:
        value, raw = at_least_float32(self.statistic.compute(x, sets, condition)[0]).chunk(2, 1)
        evidence = softplus(raw) * sets.sizes.unsqueeze(1)
        precision = 1 + evidence
        return Normal(value * evidence / precision, precision.rsqrt(), validate_args=False)

    def _observation(self, context: Tensor, sets: SetLayout, latents: list[Tensor]) -> Distribution:
        out = _given(self.decoder, context, sets, latents)
        if self.likelihood == "gaussian":
            return _normal(out)
        return Bernoulli(logits=out, validate_args=False)


def _given(network: nn.Module, context: Tensor, sets: SetLayout, parts: list[Tensor]) -> Tensor:
    """``network([c, *parts])`` for each element, with the context's share done once per set."""
    assert isinstance(network, SharedMLP)
    if not parts:
        return ops.broadcast(at_least_float32(network(context)), sets)
    own = join(*parts)
    lookup = ops.Lookup(network[0].project(context, own.size(1)), sets.batch)
    return at_least_float32(network(own, lookup=lookup))


def _normal(out: Tensor) -> Normal:
    mean, raw = out.chunk(2, 1)
    # Validation would wait for the device, and a NaN shows in its set's result anyway.
    return Normal(mean, softplus(raw) + _MIN_STD, validate_args=False)
