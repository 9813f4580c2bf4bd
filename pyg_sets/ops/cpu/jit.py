"""Compile Numba kernels so that they are safe beside torch, threads and ``fork``."""

import os
import threading
import zlib
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from torch import Tensor

# Below this many operations, waking the other threads costs more than it saves.
_PARALLEL_WORK = 40_000

# Numba's workqueue layer aborts on concurrent calls, and its OpenMP layer after a fork.
_pool_in_use = threading.Lock()
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@cache
def _sources_checksum() -> int:
    """Numba's cache watches a kernel's own file, but not those of its helpers."""
    return zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


class Kernel:
    """One source with ``prange`` loops, compiled lazily as a parallel kernel and a serial twin.

    Call it with CPU tensors, arrays and numbers. ``work`` is a rough count of operations: small
    jobs stay on the calling thread.
    """

    def __init__(self, source: Callable[..., Any], fastmath: set[str]) -> None:
        self._source = source
        self._fastmath = fastmath

    def _compile(self, parallel: bool) -> Callable[..., Any]:
        source: Any = self._source
        twin = FunctionType(source.__code__, source.__globals__, closure=source.__closure__)
        # Numba's cache key ignores `parallel=`, so each twin needs a name of its own.
        kind = "parallel" if parallel else "serial"
        twin.__qualname__ = f"{source.__qualname__}_{kind}_{_sources_checksum():x}"
        # Only explicit `prange` loops go parallel, not each array expression.
        loops = dict.fromkeys(("comprehension", "reduction", "setitem", "numpy", "fusion"), False)
        options = {
            "parallel": loops if parallel else False,
            "nogil": True,
            "fastmath": self._fastmath or False,
            "error_model": "numpy",
        }
        try:
            return numba.njit(cache=True, **options)(twin)
        except RuntimeError:  # Nowhere to write the cache.
            return numba.njit(**options)(twin)

    @cached_property
    def serial(self) -> Callable[..., Any]:
        """The twin that stays on the calling thread. It takes arrays, not tensors."""
        return self._compile(parallel=False)

    @cached_property
    def _parallel(self) -> Callable[..., Any]:
        return self._compile(parallel=True)

    def __call__(self, *args: Any, work: float = float("inf")) -> Any:
        arrays = [arg.numpy(force=True) if isinstance(arg, Tensor) else arg for arg in args]
        threads = torch.get_num_threads()
        if threads == 1 or work < _PARALLEL_WORK or _forked or not _pool_in_use.acquire(False):
            return self.serial(*arrays)
        try:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            return self._parallel(*arrays)
        finally:
            _pool_in_use.release()
            if torch.get_num_threads() != threads:  # Numba and torch may share one OpenMP.
                torch.set_num_threads(threads)


def kernel(*fastmath: str) -> Callable[[Callable[..., Any]], Kernel]:
    """Make a :class:`Kernel`. Name each LLVM fast-math flag: the full set would drop NaNs."""
    return lambda source: Kernel(source, set(fastmath))
