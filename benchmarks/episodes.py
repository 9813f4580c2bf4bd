"""The matching network and the Neural Statistician, forward and backward, on equal sizes."""

import copy
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import normalize, one_hot, scaled_dot_product_attention, softplus

from benchmarks.harness import Case, Inputs, close
from benchmarks.peers import plain
from benchmarks.steps import passes
from pyg_sets.data import from_list
from pyg_sets.models import MatchingNetwork, NeuralStatistician
from pyg_sets.nn import AttentionBlock, SharedMLP


class DenseBlock(nn.Module):
    """A pre-norm transformer block on ``[sets, size, channels]``, with one head."""

    def __init__(self, block: AttentionBlock) -> None:
        super().__init__()
        block = copy.deepcopy(block)
        parts = block.query, block.key, block.value, block.out
        self.linears = nn.ModuleList(part.linear for part in parts)
        self.norms, self.source_norm = block.norms, block.source_norm
        self.feed_forward = plain(block.feed_forward)

    def forward(self, x: Tensor, source: Tensor | None = None) -> Tensor:
        query, key, value, out = self.linears
        normed = self.norms[0](x)
        source = normed if source is None else self.source_norm(source)
        heads = (rows.unsqueeze(1) for rows in (query(normed), key(source), value(source)))
        x = x + out(scaled_dot_product_attention(*heads).squeeze(1))
        return x + self.feed_forward(self.norms[1](x).flatten(0, 1)).view(x.shape)


class DenseMatching(nn.Module):
    def __init__(self, model: MatchingNetwork) -> None:
        super().__init__()
        self.encoder, self.scale = plain(model.encoder), model.scale
        self.support, self.query = DenseBlock(model.support_nn), DenseBlock(model.query_nn)

    def forward(self, known: Tensor, labels: Tensor, unknown: Tensor) -> Tensor:
        known, unknown = (
            self.encoder(x.flatten(0, 1)).unflatten(0, x.shape[:2]) for x in (known, unknown)
        )
        keys = self.support(known)
        scores = normalize(self.query(unknown, keys), dim=2) @ normalize(keys, dim=2).mT
        return ((self.scale * scores).softmax(2) @ one_hot(labels).to(keys.dtype)).log()


def matching(episodes: int, ways: int, inputs: Inputs) -> Case:
    known, unknown = (torch.randn(episodes, n * ways, 64, device=inputs.device) for n in (5, 15))
    labels = (torch.arange(5 * ways, device=inputs.device) % ways).expand(episodes, -1)
    support, query = from_list(list(known), y=labels.flatten()), from_list(list(unknown))
    model = MatchingNetwork(SharedMLP([64, 64, 64]), 64)
    peer = DenseMatching(model), lambda module: module(known, labels, unknown)
    return passes(inputs, [], (model, lambda module: module(support, query)), {"dense": peer})


class DenseStatistician(nn.Module):
    """The bound with one layer of latents. It too projects the context once per set."""

    def __init__(self, model: NeuralStatistician) -> None:
        super().__init__()
        self.encoder, self.head = plain(model.statistic.mlp), plain(model.statistic.head)
        self.prior, self.posterior = plain(model.priors[0]), plain(model.posteriors[0])
        self.decoder = plain(model.decoder)

    @staticmethod
    def normal(out: Tensor) -> Normal:
        mean, raw = out.chunk(2, -1)
        return Normal(mean, softplus(raw) + 1e-3, validate_args=False)

    def given(self, network: nn.Sequential, context: Tensor, x: Tensor) -> Normal:
        first = network[0]
        shared, own = first.weight.split([context.size(1), x.size(2)], dim=1)
        rows = x @ own.T + nn.functional.linear(context, shared, first.bias).unsqueeze(1)
        return self.normal(network[2:](rows.relu_().flatten(0, 1)).unflatten(0, x.shape[:2]))

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.encoder(x.flatten(0, 1)).unflatten(0, x.shape[:2]).mean(1)
        value, raw = self.head(pooled).chunk(2, 1)
        precision = 1 + softplus(raw) * x.size(1)
        belief = Normal(value * (1 - 1 / precision), precision.rsqrt(), validate_args=False)
        context = belief.rsample()
        p, q = self.normal(self.prior(context).unsqueeze(1)), self.given(self.posterior, context, x)
        fit = self.given(self.decoder, context, q.rsample()).log_prob(x).sum((1, 2))
        standard = Normal(x.new_zeros(()), x.new_ones(()), validate_args=False)
        return fit - kl_divergence(belief, standard).sum(1) - kl_divergence(q, p).sum((1, 2))


def statistician(sets: int, inputs: Inputs) -> Case:
    x = torch.randn(sets, 200, 2, device=inputs.device)
    model, data = NeuralStatistician(2), from_list(list(x))
    peer = DenseStatistician(model), lambda module: module(x)
    case = passes(inputs, [], (model, lambda module: module.elbo(data).total), {"dense": peer})

    def seeded(work: partial) -> Tensor:
        torch.manual_seed(0)
        return work()

    close(seeded(case.ours), seeded(case.peers["dense"]))
    case.check = lambda *_: None
    return case


CASES = {
    "`MatchingNetwork`, 32 episodes, 20-way 5-shot": partial(matching, 32, 20),
    "`MatchingNetwork`, one episode, 5-way 5-shot": partial(matching, 1, 5),
    "`NeuralStatistician`, 128 sets of 200": partial(statistician, 128),
    "`NeuralStatistician`, one set of 200": partial(statistician, 1),
}
