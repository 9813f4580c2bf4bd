"""Checks of the Triton layers. Without a card each runs as ``python -m``, in its own process."""

import copy
import sys
from functools import partial

import torch
from torch import nn

from pyg_sets.data import SetLayout
from pyg_sets.ops import Lookup, cuda_layers, dense, linear, linear_max, pool
from tests.ops.geometry.triton_checks import compile_launches
from tests.ops.test_dense import layer

# What a program may ask of the smallest cards of sm_86 and sm_89.
SHARED_MEMORY = 99 * 1024
RAGGED, EQUAL, BALLS = (150, 0, 1, 77, 9, 0), (80, 80), (5,) * 27
# Sizes, input and output widths, and what the layer has.
CASES = [
    (RAGGED, 3, 37, "norm"),
    (RAGGED, 35, 70, "norm max"),
    (RAGGED, 70, 9, "norm max mask"),
    (EQUAL, 32, 16, "norm mask"),
    (EQUAL, 3, 16, "norm mask lookup"),
    (RAGGED, 6, 33, "norm mask lookup leaf"),
    (EQUAL, 3, 32, "norm max"),
    (BALLS, 16, 64, "norm max mask"),
    (EQUAL, 9, 16, "norm max mask outlier"),
    (BALLS, 16, 5, "norm max one-row"),
    (BALLS, 16, 5, "norm one-row"),
    (RAGGED, 35, 70, "max lookup"),
    (EQUAL, 32, 16, "max"),
    (RAGGED, 35, 70, "norm fixed"),
    (RAGGED, 16, 16, "norm max fixed"),
    (EQUAL, 16, 70, "lookup fixed"),
]
# It is rounded before its maximum, so in half precision other rows may win.
UNFUSED_MAX = EQUAL, 20, 64, "norm max lookup"


def plain(modules, x, table, sets, mask, has):
    weight, norm = modules[0].weight, modules[1]
    z = x @ weight.T + (table[sets.batch] if "lookup" in has else 0)
    if "norm" not in has:
        z = z + modules[0].bias
    elif "one-row" in has or "fixed" in has:
        z = norm.eval()(z)
    else:
        counted = z if mask is None else z[mask]
        norm(counted)
        variance, mean = torch.var_mean(counted, 0, correction=0)
        z = (z - mean) * (variance + norm.eps).rsqrt() * norm.weight + norm.bias
    return pool(z, sets) if "max" in has else nn.functional.leaky_relu(z, 0.2)


def fused(modules, x, table, sets, mask, has):
    own = (modules[0].weight, None) if "norm" in has else tuple(modules[0].parameters())
    options = {"norm": modules[1] if "norm" in has else None, "mask": mask}
    if "max" in has:
        return linear_max(x, *own, sets, context=table if "lookup" in has else None, **options)
    lookup = Lookup(table, sets.batch) if "lookup" in has else None
    return linear(x, *own, act=nn.LeakyReLU(0.2), lookup=lookup, **options)


def results(function, modules, x, table, sizes, has, dtype):
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    modules = copy.deepcopy(modules).to(x.device, wide)
    inputs = [tensor.to(wide).requires_grad_() for tensor in (x.clone(), table.clone())]
    inputs[0].requires_grad_("leaf" not in has)
    row = torch.arange(len(x), device=x.device)
    mask = row == 3 if "one-row" in has else row % 5 > 0 if "mask" in has else None
    half = torch.autocast(x.device.type, dtype, enabled=dtype != wide)
    with half, torch.set_grad_enabled("fixed" not in has):
        out = function(modules, *inputs, SetLayout.from_sizes(sizes, x.device), mask, has)
    if "fixed" in has:
        return [out, *modules.buffers()]
    mix = torch.arange(out.numel(), device=x.device).view(out.shape).cos()
    wanted = [tensor for tensor in (*inputs, *modules.parameters()) if tensor.requires_grad]
    gradients = torch.autograd.grad((out * mix).sum(), wanted, materialize_grads=True)
    return [out, *gradients, *modules.buffers()]


def operands(sizes, depth, width, has, device):
    """Eighths: their products are exact in every dtype, and full of ties. `x` is strided."""
    modules = layer(depth, width, "fixed" not in has)
    modules[0].weight.data = torch.randint(-8, 9, (width, depth)) / 8
    x = torch.randint(-4, 13, (depth, sum(sizes)), device=device).T / 8
    if "outlier" in has:  # It is masked, and wins nothing.
        x[0, 0], modules[0].weight.data[:, 0] = -1024, modules[1].weight.sign()
    return modules, x, torch.randint(-8, 9, (len(sizes), width), device=device) / 8


def compare(sizes, depth, width, has, dtype, device):
    arguments = *operands(sizes, depth, width, has, device), sizes, has
    actual, expected = results(fused, *arguments, dtype), results(plain, *arguments, torch.float64)
    assert actual[0].dtype == dtype
    error = {torch.float32: 3e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}[dtype]
    for place, (ours, true) in enumerate(zip(actual, expected, strict=True)):
        gap, size = (float(t.detach().double().norm()) for t in (ours - true, true))
        assert gap <= error * (size + 1), f"{has}, {depth} to {width}, result {place}: {gap, size}"


def compare_winners(device):
    modules, x, _ = operands(RAGGED, 35, 70, "norm fixed", device)
    weight, norm = modules.to(device)[0].weight, modules[1]
    x[40, 1] = x[60, 0] = torch.nan
    sets = SetLayout.from_sizes(RAGGED, device)
    with torch.no_grad():
        actual = linear_max(x, weight, None, sets, norm=norm, return_winners=True)
        expected = pool(norm(x @ weight.T), sets, return_winners=True)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert actual[0].isnan().any(1).tolist() == [True] + [False] * 5


def compare_unusual_norms(device):
    """Norms that the kernels do not know take another way, to the same result."""
    for change in "strided", "untracked":
        modules, *rest = operands(EQUAL, 16, 16, "norm", device)
        modules.to(device)[1].track_running_stats = change != "untracked"
        if change == "strided":
            modules[1].weight.data = torch.randn(16, 2, device=device)[:, 0]
        twin, mask = copy.deepcopy(modules), torch.ones(160, dtype=torch.bool, device=device)
        actual = linear(rest[0], modules[0].weight, norm=modules[1], mask=mask)
        expected = twin[1](rest[0] @ twin[0].weight.T)
        both = [actual, *modules.buffers()], [expected, *twin.buffers()]
        torch.testing.assert_close(*both, rtol=1e-4, atol=1e-4)


def check_operators(device):
    """Runs the layers with `opcheck` before the first call of each operator."""
    seen, originals = set(), {}

    def checked(operator, *args):
        if operator not in seen:
            seen.add(operator)
            detached = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
            torch.library.opcheck(operator, detached, test_utils=("test_schema", "test_faketensor"))
        return operator(*args)

    for name in dir(cuda_layers):
        if name.startswith("_cuda_"):
            originals[name] = getattr(cuda_layers, name)
            setattr(cuda_layers, name, partial(checked, originals[name]))
    try:
        for has in "norm mask lookup", "norm max mask", "max":
            compare(EQUAL, 16, 16, has, torch.float32, device)
    finally:
        vars(cuda_layers).update(originals)
    assert seen == set(originals.values())


def build(capability, dtype):
    from pyg_sets.ops.cuda import product

    built = compile_launches(capability)
    product._has_quick_tf32 = lambda device: capability != 86
    torch.Tensor.index_add_ = lambda self, *_: self  # No kernel has run, so no winner is valid.
    counts = []
    for sizes in (5,) * 57, (1, 0, 300), (32,) * 16, (7,) * 113:
        for depth, has in (3, "norm mask lookup"), (128, "norm mask"), (128, "norm max mask"):
            results(fused, *operands(sizes, depth, 512, has, "cpu"), sizes, has, dtype)
        counts.append(len(built))
    assert len(set(counts)) == 1, f"a change of size must not compile again: {counts}"
    for compiled in built.values():
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY


if __name__ == "__main__":
    torch.manual_seed(0)
    cuda_layers.use_triton = lambda x: True
    dense.FEWEST_ENTRIES, dense.FEWEST_ON_CARD = (0, 0, 0), 0
    if sys.argv[1] == "interpret":  # The interpreter has no bfloat16.
        for case in *CASES, UNFUSED_MAX:
            compare(*case, torch.float32, "cpu")
        for case in CASES[2::3]:
            compare(*case, torch.float16, "cpu")
        compare_winners("cpu")
        compare_unusual_norms("cpu")
        check_operators("cpu")
    else:
        build(int(sys.argv[2]), getattr(torch, sys.argv[3]))
