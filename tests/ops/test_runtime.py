"""Kernels beside threads, forks, read-only installs, the compiler and other processors."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from pyg_sets import ops
from pyg_sets.ops.cpu import buffers
from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.geometry import Neighbours
from pyg_sets.ops.grouping import neighbour_max
from pyg_sets.ops.library import OPERATORS

X, BATCH = torch.arange(64000.0).cos().view(2000, 32), torch.arange(2000) // 100


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def work(_=None):
    return ops.linear_max(X, X[:40], None, BATCH) + ops.pool(X, BATCH, "sum")[:, :1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_after_the_parent(two_threads):
    expected = work()
    loader = DataLoader(range(2), num_workers=1, collate_fn=work, multiprocessing_context="fork")
    torch.testing.assert_close(list(loader), [expected] * 2)


def test_several_threads_at_once(two_threads):
    with ThreadPoolExecutor(4) as threads:
        torch.testing.assert_close(list(threads.map(work, range(40))), [work()] * 40)


def test_torch_governs_the_threads(two_threads):
    @kernel()
    def mark(out):
        for i in numba.prange(len(out)):
            out[i] = numba.get_thread_id()

    seen = np.zeros(1000, np.int64)
    for threads in (min(2, numba.config.NUMBA_NUM_THREADS), 1):
        torch.set_num_threads(threads)
        mark(seen)
        assert len(set(seen)) == torch.get_num_threads() == threads


def test_a_kernel_with_nowhere_to_cache():
    """Numba finds no cache folder for this source, as in a read-only install without a home."""
    scope = {}
    exec(compile("def double(x): return 2 * x", "/nowhere/kernel.py", "exec"), scope)
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(scope["double"])
    assert kernel()(scope["double"])(21, work=0) == 42


def test_a_block_is_used_again_only_when_every_view_of_it_is_gone():
    buffers.release()
    first = buffers.empty((600, 1000), torch.float32).fill_(1)
    address, view, array = first.data_ptr(), first[5], first.numpy()[7]
    del first
    for _ in range(2):
        assert buffers.empty((600, 1000), torch.float32).fill_(2).data_ptr() != address
        assert view.sum() == 1000
        array = None
    del view, array
    assert buffers.empty((590, 1000), torch.int32).data_ptr() == address


def test_spare_blocks_are_bounded(monkeypatch):
    monkeypatch.setattr(buffers, "SPARE_BYTES", 10_000_000)
    tensors = [buffers.empty((size,), torch.uint8) for size in [3_000_000] * 5 + [20_000_000]]
    del tensors
    assert 0 < sum(map(len, buffers._spare.values())) <= 10_000_000


def test_narrow_vectors(tmp_path):
    """A processor without AVX-512 gets other vector widths."""
    program = """
import torch
from pyg_sets.ops import linear_max
from pyg_sets.ops.cpu.simd import VECTOR_BYTES
assert VECTOR_BYTES == 32
x, w = torch.randn(300, 13, dtype=torch.float64), torch.randn(21, 13, dtype=torch.float64)
norm = torch.nn.BatchNorm1d(21).double()
torch.testing.assert_close(linear_max(x, w, norm=norm)[0], norm(x @ w.T).amax(0))
"""
    options = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_DIR": str(tmp_path),
        "OMP_NUM_THREADS": "1",
    }
    subprocess.run([sys.executable, "-c", program], env=os.environ | options, check=True)


def test_every_operator_of_a_training_step_passes_opcheck():
    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "pyg_sets":
                copies = [a.detach().clone() if torch.is_tensor(a) else a for a in args]
                calls.setdefault(function, copies)
            return function(*args, **kwargs or {})

    calls = {}
    x, weight = X[:300].clone().requires_grad_(), X[:32].clone().requires_grad_()
    batch, norm = BATCH[50:350], nn.BatchNorm1d(32)
    with Recorder():
        lookup = ops.Lookup(ops.pool(x, batch) + ops.pool(x, batch, "sum"), batch)
        hidden = ops.linear(x, weight, act=nn.ReLU(), lookup=lookup)
        hidden = neighbour_max(hidden, Neighbours(batch.unsqueeze(1), batch * 0 + 1))
        ops.linear_max(hidden, weight, None, batch, norm=norm).sum().backward()
        ops.softmax(x, batch)
    assert len(calls) == 17
    for function, args in calls.items():
        assert function in OPERATORS.values()
        torch.library.opcheck(function, args)


def test_importing_the_package_loads_nothing_heavy():
    program = """
import sys, pyg_sets
assert not {"torch", "lightning", "pandas", "trimesh", "matplotlib", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
