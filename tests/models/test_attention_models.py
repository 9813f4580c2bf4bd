import pytest
import torch

from pyg_sets import create_model
from pyg_sets.data import from_list

SMALL = {"width": 8, "heads": 2}


def test_set_transformer_has_the_published_size():
    assert sum(p.numel() for p in create_model("set_transformer", 3, 40).parameters()) == 1_140_264


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("attention_mil", {}),
        ("set_transformer", SMALL),
        ("set_transformer", {**SMALL, "norm": "pre", "seeds": 2}),
        ("set_transformer", {**SMALL, "norm": "post", "inducing_points": None}),
        ("set_transformer", {**SMALL, "form": "transformer"}),
    ],
)
def test_only_the_input_sites_read_the_input(name, options):
    model, x = create_model(name, 8, 2, level="element", **options), torch.randn(6, 8)
    changed = x.clone()
    changed[0, 7] += 10
    assert not torch.equal(model(from_list([x]))[1], model(from_list([changed]))[1])
    with torch.no_grad():
        for site in model.input_sites():
            site.linear.weight[:, 7] = 0
    torch.testing.assert_close(model(from_list([changed])), model(from_list([x])))


def test_scores_find_the_instance_that_decides_the_bag():
    torch.manual_seed(0)
    model = create_model("attention_mil", 4, 2, element_channels=[16], attention_channels=8)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    labels = torch.arange(32) % 2

    def bags():
        x = torch.randn(32, 10, 4)
        x[:, 3, 0] += 5 * labels
        return from_list(list(x))

    for _ in range(80):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(bags()), labels).backward()
        optimizer.step()
    scores = model.eval().scores(bags()).view(32, 10)
    torch.testing.assert_close(scores.sum(1), torch.ones(32))
    assert (scores[labels == 1].argmax(1) == 3).sum() >= 14
