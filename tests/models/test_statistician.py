import math

import pytest
import torch
from torch.nn.functional import softplus
from torch_geometric.data import Data

from pyg_sets import create_model
from pyg_sets.data import from_list
from pyg_sets.models import NeuralStatistician
from pyg_sets.ops.backend import portable
from pyg_sets.testing import assert_set_function, random_sets
from tests.devices import needs_card

SIZES = (9, 0, 1, 4, 0)


def small(**options):
    defaults = {"context_channels": 3, "latent_channels": [2, 4], "hidden_channels": [8]}
    return NeuralStatistician(2, **(defaults | options))


def as_data(x, batch, size):
    return Data(x=x, batch=batch, ptr=torch.zeros(size + 1))


def zeroed(model):
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return model


def gaussian(network, *parts):
    mean, raw = network(torch.cat(parts)).chunk(2)
    return mean, softplus(raw) + 1e-3


def kl(mean, std, other_mean, other_std):
    spread = (std**2 + (mean - other_mean) ** 2) / other_std**2
    return ((other_std / std).log() + spread / 2 - 0.5).sum()


def elbo_of_one_set(model, x, context_noise, latent_noises):
    """The three terms, an element at a time."""
    pooled = model.statistic.mlp(x).sum(0) / max(len(x), 1)
    value, raw = model.statistic.head(pooled).chunk(2)
    precision = 1 + len(x) * softplus(raw)
    mean, std = value * (1 - 1 / precision), precision**-0.5
    c, fit, latent_kl = mean + std * context_noise, x.new_zeros(()), x.new_zeros(())
    for i, element in enumerate(x):
        z = []
        for prior, posterior, noise in zip(
            model.priors, model.posteriors, latent_noises, strict=True
        ):
            q = gaussian(posterior, c, *z[-1:], element)
            latent_kl = latent_kl + kl(*q, *gaussian(prior, c, *z[-1:]))
            z.append(q[0] + q[1] * noise[i])
        if model.likelihood == "gaussian":
            centre, width = gaussian(model.decoder, c, *z)
            terms = (
                -(((element - centre) / width) ** 2) / 2 - (width * math.sqrt(2 * math.pi)).log()
            )
        else:
            p = model.decoder(torch.cat([c, *z])).sigmoid()
            terms = element * p.log() + (1 - element) * (1 - p).log()
        fit = fit + terms.sum()
    return torch.stack([fit, kl(mean, std, 0, 1), latent_kl])


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
@pytest.mark.parametrize("other_devices", [False, True])
def test_elbo_and_its_gradients_agree_with_a_loop(likelihood, other_devices):
    model = small(likelihood=likelihood).double()
    x, batch = random_sets(SIZES, 2, dtype=torch.float64)
    x, batch = x + 0.5, batch[torch.randperm(len(x))]
    torch.manual_seed(1)
    with portable(other_devices):
        actual = torch.stack(model.elbo(as_data(x, batch, len(SIZES))), dim=1)

    torch.manual_seed(1)
    shapes = (len(SIZES), 3), (len(x), 2), (len(x), 4)
    context_noise, *noises = (torch.randn(shape, dtype=x.dtype) for shape in shapes)
    expected = torch.stack(
        [
            elbo_of_one_set(model, x[batch == s], context_noise[s], [n[batch == s] for n in noises])
            for s in range(len(SIZES))
        ]
    )
    torch.testing.assert_close(actual, expected)
    assert not actual[[1, 4]].any()
    gradients = (torch.autograd.grad(t.sum(), list(model.parameters())) for t in (actual, expected))
    torch.testing.assert_close(*gradients)


def test_elbo_by_hand():
    # Zero weights give every Gaussian the mean 0, and softplus(0) is log 2.
    model = zeroed(NeuralStatistician(1, context_channels=1, hidden_channels=[4]))
    bound = model.elbo(from_list([[1.0, -1.0]]))
    assert bound.log_likelihood.item() == pytest.approx(-3.18309, abs=1e-4)
    assert bound.context_kl.item() == pytest.approx(0.14440, abs=1e-4)
    assert bound.latent_kl.item() == 0
    assert bound.total.item() == pytest.approx(-3.32749, abs=1e-4)


def test_elbo_is_under_the_likelihood_that_sampling_gives():
    model = small(likelihood="bernoulli")
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    drawn = model.generate(torch.randn(20_000, 3), 2).x.view(-1, 4)
    one = torch.tensor([1.0, 0.0, 1.0, 1.0])
    likelihood = (drawn == one).all(1).float().mean().log()
    assert -10 < model.elbo(from_list([one.view(2, 2)] * 2000)).total.mean() < likelihood


def test_embedding_treats_its_input_as_sets():
    model = small().eval()
    assert_set_function(lambda *args: model(as_data(*args)), 2)


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
def test_elbo_treats_its_input_as_sets(likelihood, monkeypatch):
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda self: self.loc + self.scale)
    model = small(likelihood=likelihood).eval()
    assert_set_function(lambda x, *rest: model.elbo(as_data(x + 0.5, *rest)).total, 2)


def test_larger_sets_are_surer_and_empty_ones_have_the_prior():
    x = torch.randn(3, 2)
    belief = small().posterior(from_list([x[:0], x, x.repeat(10, 1)]))
    assert belief.mean[0].tolist() == [0, 0, 0] and belief.stddev[0].tolist() == [1, 1, 1]
    assert (belief.stddev.diff(dim=0) < 0).all()


def test_samples_follow_the_set_that_they_are_given():
    model = NeuralStatistician(1, context_channels=2, latent_channels=[1], hidden_channels=[16])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        data = from_list(list(2 * torch.randn(16, 1) + 0.5 * torch.randn(16, 12)))
        optimizer.zero_grad()
        (-model.elbo(data).total.mean()).backward()
        optimizer.step()
    drawn = model.sample(from_list([0.5 * torch.randn(12) + mean for mean in (-2, 2)]), 300)
    assert drawn.ptr.tolist() == [0, 300, 600]
    assert drawn.x.view(2, -1).mean(1).tolist() == pytest.approx([-2, 2], abs=0.7)
    assert drawn.x.view(2, -1).std(1).tolist() == pytest.approx([0.5, 0.5], abs=0.3)


def test_bernoulli_samples_have_the_decoders_rate():
    model = zeroed(small(likelihood="bernoulli"))
    model.decoder[-1].linear.bias.data = torch.tensor([0.2, 0.9]).logit()
    x = model.generate(torch.zeros(1, 3), 4000).x
    assert x.unique().tolist() == [0, 1]
    assert x.mean(0).tolist() == pytest.approx([0.2, 0.9], abs=0.03)


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
def test_samples_are_seeded_and_show_a_nan_in_their_own_set(likelihood):
    model, data = small(likelihood=likelihood), from_list([[[0, torch.nan]], [[0.5, 1]], []])
    draws = []
    for _ in range(2):
        torch.manual_seed(3)
        draws.append(model.sample(data, 5).x)
    assert draws[0][:5].isnan().all()
    assert torch.equal(draws[0][5:], draws[1][5:]) and len(draws[0]) == 15


@pytest.mark.parametrize("sizes", [(1,), (0, 3, 0), (0,)], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_tiny_batches_train(sizes, autocast):
    model = small()
    with torch.autocast("cpu", enabled=autocast):
        total = model.elbo(as_data(*random_sets(sizes, 2), len(sizes))).total
    total.sum().backward()
    assert total.shape == (len(sizes),) and total.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_any_model_can_be_the_statistic():
    model = small(statistic=create_model("set_transformer", 2, 6, width=8)).eval()
    assert_set_function(lambda *args: model.embed(as_data(*args)), 2)
    before = [parameter.clone() for parameter in model.parameters()]
    model.reset_parameters()
    assert not any(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: small(likelihood="poisson"), "'poisson'"),
        (lambda: small(latent_channels=[]), "at least one width"),
        (lambda: small(statistic=create_model("simple", 2, 3)), r"\(2, 6, 'set'\), got \(2, 3"),
        (lambda: small().elbo(from_list([torch.ones(3, 5)])), "takes 2 channels"),
        (lambda: small(likelihood="bernoulli").elbo(from_list([[[0, 255]]])), "0 to 1, got 0"),
        (lambda: small().generate(torch.zeros(3), 4), r"\[sets, 3\], got \[3\]"),
        (lambda: small().generate(torch.zeros(1, 3), 0), "num_samples"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@needs_card
def test_cuda_agrees_with_the_cpu():
    model, data = small().double(), as_data(*random_sets(SIZES, 2), len(SIZES))
    expected = model.embed(data)
    model, data = model.cuda(), data.cuda()
    torch.testing.assert_close(model.embed(data).cpu(), expected)
    assert model.elbo(data).total.isfinite().all() and model.sample(data, 3).x.is_cuda
