"""Cases that run one network as ours and as a peer's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness import Case, Inputs, close
from pyg_sets.capture import Captured
from pyg_sets.models import SetModel

Network = tuple[nn.Module, Callable[[nn.Module], Tensor]]
"""A module, and how to get a result from it."""


def _with_compiled(peers: dict[str, Network], inputs: Inputs) -> dict[str, Network]:
    """Add each dense peer under ``torch.compile``, if asked; on a card, with CUDA graphs."""
    torch.compiler.reset()
    dense = {
        name: peer
        for name, peer in peers.items()
        if inputs.compiled and ("dense" in name or name == "Conv1d")
    }
    mode = "reduce-overhead" if inputs.device.type == "cuda" else None
    whole = torch.compile(dynamic=False, fullgraph=True, mode=mode)
    return peers | {f"{name} compiled": (whole(m), f) for name, (m, f) in dense.items()}


def _captured(make: Callable[..., Any], ours: Network, inputs: Inputs) -> Any:
    module, call = ours
    if inputs.device.type != "cuda" or not isinstance(module, SetModel):
        return None
    replayed = Captured(module)
    return make(module, lambda _: call(replayed))


def _infer(module: nn.Module, call: Callable[[nn.Module], Tensor]) -> Callable[[], Tensor]:
    module.eval()
    return torch.inference_mode()(lambda: call(module))


def inference(inputs: Inputs, ours: Network, peers: dict[str, Network], **case: Any) -> Case:
    """A forward pass in eval mode. The networks hold the same weights, so their results agree."""
    works = {name: _infer(*peer) for name, peer in _with_compiled(peers, inputs).items()}
    return Case(_infer(*ours), works, captured=_captured(_infer, ours, inputs), **case)


def _train(module: nn.Module, call: Callable[[nn.Module], Tensor]) -> Callable[[], None]:
    module.train()
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        out = call(module)
        labels = torch.arange(len(out), device=out.device) % out.size(1)
        nn.functional.cross_entropy(out, labels).backward()
        optimizer.step()

    return step


def training(inputs: Inputs, ours: Network, peers: dict[str, Network], **case: Any) -> Case:
    """Forward, cross-entropy, backward and AdamW.

    Dropout and sampling are random in training, so the networks are compared in eval mode first.
    """
    check = case.pop("check", close)
    for peer in peers.values():
        check(_infer(*ours)(), _infer(*peer)())
    works = {name: _train(*peer) for name, peer in _with_compiled(peers, inputs).items()}
    captured = _captured(_train, ours, inputs)
    return Case(_train(*ours), works, check=lambda *_: None, captured=captured, **case)


def passes(inputs: Inputs, tensors: list[Tensor], ours: Network, peers: dict[str, Network]) -> Case:
    """Forward and backward, for the parameters and for ``tensors``."""
    grad = torch.randn_like(ours[1](ours[0].to(inputs.device)))

    def work(module: nn.Module, call: Callable[[nn.Module], Tensor]) -> Tensor:
        out = call(module).reshape(grad.shape)
        torch.autograd.grad(out, [*tensors, *module.parameters()], grad)
        return out

    works = {name: partial(work, m.to(inputs.device), call) for name, (m, call) in peers.items()}
    return Case(partial(work, *ours), works)
