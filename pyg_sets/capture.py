"""Record a model's launches as CUDA graphs and replay them, so that Python leaves the step."""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_sets.data import SetLayout, make_batch
from pyg_sets.data.convert import ELEMENT_KEYS
from pyg_sets.ops.backend import in_autocast, refuse_second_derivative, use_triton

__all__ = ["Captured"]

_KEYS = (*ELEMENT_KEYS, "condition", "y")
# Plain calls come first. They compile the kernels, and show that a shape is worth recording.
_PLAIN_CALLS = 2
_MOST_SHAPES = 16


class Captured:
    """Call it as ``model(data)``, with or without gradients. On a card it launches far less.

    From the third batch of the same shape it replays a recording. It calls the model as usual on
    the CPU, on sets of mixed sizes, with hooks, with inputs that need a gradient, while an earlier
    result awaits its backward pass, on any thread or stream but the first, and where the model
    waits for the device. A change of the model's modes, attributes or tensors starts a new
    recording. Other Python state is not seen.
    No other thread may wait for the card while it records.

    Args:
        model: Its weights are read where they are, so an optimiser's steps take effect.
        function: ``function(model, data)``, such as a loss, in place of ``model(data)``. It may
            read ``pos``, ``normal``, ``x``, ``condition`` and ``y``, and returns one tensor.

    Attributes:
        replays: How many calls were replayed.
        refusal: Why the last recording that failed did so, or ``None``.

    >>> from pyg_sets import create_model
    >>> from pyg_sets.data import from_padded
    >>> fast = Captured(create_model("simple", 3, 10))
    >>> fast(from_padded(torch.randn(8, 100, 3))).shape
    torch.Size([8, 10])
    """

    def __init__(
        self, model: nn.Module, function: Callable[[Any, Any], Tensor] | None = None
    ) -> None:
        self.replays = 0
        self.refusal: str | None = None
        self._call = _Call(model, function)
        self._shapes: dict[Any, _Shape] = {}
        self._caller: Any = None
        self._awaited: Callable[[], Any] = lambda: None

    def __call__(self, data: Data) -> Tensor:
        inputs = {key: data[key] for key in _KEYS if key in data} if isinstance(data, Data) else {}
        recording = self._recording(data, inputs)
        if recording is None:
            return self._call(data)
        self.replays += 1
        for key, value in inputs.items():
            recording.inputs[key].copy_(value)
        if not recording.parameters:
            return recording.run()
        turn = _Turn(recording)
        self._awaited = weakref.ref(turn)
        return _Replay.apply(turn, *recording.parameters)

    def _recording(self, data: Data, inputs: dict[str, Any]) -> "_Recording | None":
        plain = (
            isinstance(t, Tensor) and t.is_cuda and not t.requires_grad for t in inputs.values()
        )
        if inputs.keys().isdisjoint(ELEMENT_KEYS) or not all(plain) or self._awaited() is not None:
            return None
        rows = next(iter(inputs.values()))
        caller = threading.get_ident(), torch.cuda.current_stream(rows.device)
        self._caller = self._caller or caller
        if caller != self._caller or _has_hooks(vars(nn.modules.module).items()):
            return None
        sets = SetLayout.from_data(data, rows)
        if not sets.equal_size or sets.order is not None:
            return None
        key = (
            *((key, t.shape, t.dtype, t.device) for key, t in inputs.items()),
            *(sets.num_sets, self._call.model.training, torch.is_grad_enabled()),
            in_autocast(rows) and torch.get_autocast_dtype("cuda"),
            use_triton(rows),
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cuda.matmul.fp32_precision,
        )
        shape = self._shapes.pop(key, None)
        if shape is None or not shape.is_current():
            shape = _Shape(self._call.model)
        self._shapes[key] = shape
        if len(self._shapes) > _MOST_SHAPES:
            del self._shapes[next(iter(self._shapes))]
        shape.calls += 1
        if shape.calls == _PLAIN_CALLS + 1 and not shape.hooked:
            # One recording runs at a time and its results are copied, so all share their memory.
            pools = (s.recording.forward.pool() for s in self._shapes.values() if s.recording)
            try:
                shape.recording = _Recording(self._call, inputs, sets, next(pools, None))
            except Exception as error:  # The plain call raises what is not the recording's fault.
                self.refusal = str(error)
        return shape.recording


def _has_hooks(tables: Iterable[tuple[str, Any]]) -> bool:
    """Whether any of these attributes, of a module or of torch, holds a hook that a call runs."""
    return any(name.endswith("_hooks") and "state_dict" not in name and t for name, t in tables)


class _Call(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[[Any, Any], Tensor] | None) -> None:
        super().__init__()
        self.model, self._functions = model, (function,)

    def forward(self, data: Data) -> Tensor:
        (function,) = self._functions
        return self.model(data) if function is None else function(self.model, data)


class _Shape:
    """One kind of call, and the state of the model for which it has been counted."""

    def __init__(self, model: nn.Module) -> None:
        self.calls = 0
        self.recording: _Recording | None = None
        owners = [vars(module) for module in model.modules()]
        inner = [item for owner in owners for item in owner.items() if isinstance(item[1], dict)]
        self.hooked = _has_hooks(inner)
        self._views = [table.values() for table in (*owners, *(table for _, table in inner))]
        self._values = list(chain.from_iterable(self._views))
        self._tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._places = self._where()

    def _where(self) -> list[tuple[int, bool]]:
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]

    def is_current(self) -> bool:
        values = list(chain.from_iterable(self._views))
        same = len(values) == len(self._values) and all(map(is_, values, self._values))
        return same and self._where() == self._places


class _Recording:
    """The graphs of a forward and a backward pass. Recording them runs nothing."""

    def __init__(self, call: _Call, inputs: dict[str, Tensor], sets: SetLayout, pool: Any) -> None:
        training = torch.is_grad_enabled()
        learnt = {name: p for name, p in call.named_parameters() if training and p.requires_grad}
        self.parameters: list[Tensor] = []
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.inference_mode(False), torch.set_grad_enabled(training):
            self.inputs = {key: value.clone() for key, value in inputs.items()}
            self._data = make_batch(SetLayout.equal(sets.num_sets, sets.max_size, sets.device))
            self._data.update(self.inputs)
            # New leaves, since autograd ties the old ones to the stream that first used them.
            leaves = {name: p.detach().requires_grad_() for name, p in learnt.items()}
            with _recorded(self.forward, pool, sets.device):
                out = torch.func.functional_call(call, leaves, self._data)
            self._out = out.detach()
            if not out.requires_grad:
                return
            self._grad = torch.empty_like(out)
            with (
                torch.autocast("cuda", enabled=False),
                torch.autograd.set_multithreading_enabled(False),
                _recorded(self.backward, self.forward.pool(), sets.device),
            ):
                found = torch.autograd.grad(out, [*leaves.values()], self._grad, allow_unused=True)
                self._gradients = torch.cat([g.flatten() for g in found if g is not None])
        self.parameters = [p for p, g in zip(learnt.values(), found, strict=True) if g is not None]
        self._sizes = [parameter.numel() for parameter in self.parameters]

    def run(self) -> Tensor:
        self.forward.replay()
        return self._out.clone()

    def gradients(self, grad: Tensor) -> list[Tensor]:
        self._grad.copy_(grad)
        self.backward.replay()
        parts = zip(self._gradients.clone().split(self._sizes), self.parameters, strict=True)
        return [part.view_as(parameter) for part, parameter in parts]


@contextmanager
def _recorded(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> Iterator[None]:
    """Record into ``graph``. A wait for the device raises before it can spoil the stream."""
    waits, cached = torch.cuda.get_sync_debug_mode(), torch.is_autocast_cache_enabled()
    collecting = gc.isenabled()
    with torch.cuda.device(device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        with torch.cuda.graph(graph, pool, _stream(device), capture_error_mode="relaxed"):
            try:
                gc.disable()  # A graph must not be freed while another is recorded.
                torch.cuda.set_sync_debug_mode("error")
                torch.set_autocast_cache_enabled(False)
                yield
            finally:
                torch.cuda.set_sync_debug_mode(waits)
                torch.set_autocast_cache_enabled(cached)
                if collecting:
                    gc.enable()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs can share memory only if they were recorded on the same stream."""
    return torch.cuda.Stream(device)


class _Turn:
    """While this lives, a replayed forward pass has saved values in the shared memory."""

    def __init__(self, recording: _Recording) -> None:
        self.recording = recording


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turn: _Turn, *parameters: Tensor) -> Tensor:
        ctx.turn = turn
        ctx.save_for_backward(*parameters)
        return turn.recording.run()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative("a captured model")
        if ctx.turn is None:
            raise RuntimeError("a captured call has one backward pass: for more, call the model")
        _ = ctx.saved_tensors  # This raises if a weight has changed since the forward pass.
        turn, ctx.turn = ctx.turn, None
        return None, *turn.recording.gradients(grad)
