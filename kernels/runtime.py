"""What every op shares: compiling, threads, and the choice between its CPU and CUDA path."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, wraps
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from brgpu.writable import is_writable, temporary_folder

try:
    import triton as triton
    from triton import language
except ImportError:  # CPU builds of torch come without Triton, and never launch a kernel
    triton = None
    language = SimpleNamespace(constexpr=int)
tl: Any = language

F = TypeVar("F", bound=Callable[..., Any])
Array = NDArray[Any]  # what a tensor is inside a function that Numba compiles

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
_TUNING = os.environ.get("BRGPU_AUTOTUNE") == "1"  # `make gpu-check ARGS=--tune` sets it
LAUNCHES = [(1, 2), (2, 2), (4, 2), (4, 3), (8, 2), (8, 4)]  # the warps and stages to try
_ONE_CALLER = threading.Lock()
_LIBRARY = torch.library.Library("brgpu", "DEF")
_NUMBA: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},  # infinities and NaN keep their meaning
}
_forked = False


class _Autotuned:
    """A Triton kernel that tries each of `LAUNCHES`, whatever its caller asks for."""

    def __init__(self, kernel: Any) -> None:
        configs = [
            triton.Config({}, num_warps=warps, num_stages=stages) for warps, stages in LAUNCHES
        ]
        constants = [parameter.name for parameter in kernel.params if parameter.is_constexpr]
        self.kernel = triton.autotune(configs, constants)(kernel)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, num_warps: int = 0, num_stages: int = 0, **options: Any) -> Any:
            return self.kernel[grid](*args, **options)

        return launch


def gpu_kernel(function: Callable[..., Any]) -> Any:
    """Compile with `triton.jit`, if Triton is installed."""
    if not triton:
        return function
    tuned = _TUNING and not INTERPRETING and function.__name__.endswith("_kernel")
    return _Autotuned(triton.jit(function)) if tuned else triton.jit(function)


def _digest_of_sources() -> str:
    """Return a digest of all the source files in this folder."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("[!.]*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


_SOURCES = _digest_of_sources()


class _NamedBySources(CompileResultCacheImpl):
    """Puts the digest of the sources in the name of each file of cached machine code.

    Numba watches only the file that defines a function. But the machine code also holds the
    functions, vector operations and constants that it takes from the other files here.
    """

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.{_SOURCES}"


class _OptionalCache(FunctionCache):
    """Numba's cache of machine code, in which a full or unreadable disk only costs time."""

    _impl_class = _NamedBySources

    def load_overload(self, signature: object, context: object) -> object:
        with suppress(OSError):
            return super().load_overload(signature, context)
        return None

    def save_overload(self, signature: object, code: object) -> None:
        with suppress(OSError):
            super().save_overload(signature, code)


def _compile(function: Callable[..., Any], *, parallel: bool) -> Any:
    compiled = numba.njit(parallel=parallel, **_NUMBA)(function)
    with suppress(RuntimeError):  # Numba has found no folder that it can write to
        compiled._cache = _OptionalCache(function)
    return compiled


def cpu_function(function: Callable[..., Any]) -> Any:
    """Compile with Numba, for one thread. The machine code is cached on disk, if it can be."""
    return _compile(function, parallel=False)


@cache
def _start_threads() -> int:
    """Start Numba's pool of threads, and return its size."""
    threads = torch.get_num_threads()
    most: int = numba.get_num_threads()  # starts Numba's pool, which resets torch's count
    torch.set_num_threads(threads)
    return most


def _after_fork() -> None:
    """Keep a forked child to one thread.

    OpenMP's threads do not survive a fork: torch would wait for them for ever, and Numba aborts.
    """
    global _forked
    _forked = True
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def _torch_threads() -> Iterator[None]:
    """Give Numba as many threads as torch has, for the length of the block."""
    most = _start_threads()
    before = numba.get_num_threads()
    numba.set_num_threads(min(most, torch.get_num_threads()))
    try:
        # Numba's last resort for threads aborts the process if two callers meet.
        with _ONE_CALLER if numba.threading_layer() == "workqueue" else nullcontext():
            yield
    finally:
        numba.set_num_threads(before)


def cpu_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a `numba.prange` loop that takes tensors and runs on torch's number of threads."""
    parallel = _compile(function, parallel=True)

    @cache
    def serial() -> Any:
        # Numba's cache goes by a function's name, and would give back the parallel code.
        twin = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        twin.__qualname__ = f"{function.__qualname__}_serial"
        return cpu_function(twin)

    @wraps(function)
    def launch(*args: Any) -> Any:
        arrays = [a.detach().numpy() if isinstance(a, Tensor) else a for a in args]
        if _forked:
            return serial()(*arrays)
        with _torch_threads():
            return parallel(*arrays)

    return launch


@cache
def _place_triton_cache() -> None:
    """Triton cannot compile without a folder to write to, so give it one if it has none."""
    if triton and not is_writable(triton.knobs.cache.dir):
        triton.knobs.cache.dir = str(temporary_folder())


def host_empty(*shape: int, dtype: DTypeLike) -> Tensor:
    """Return an empty CPU tensor from NumPy, whose huge pages cause 500 times fewer page faults."""
    return torch.from_numpy(np.empty(shape, dtype))


def large_empty(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return an empty float32 tensor that is quick to fill for the first time."""
    if device.type == "cpu":
        return host_empty(*shape, dtype=np.float32)
    return torch.empty(shape, device=device)


def custom_op(name: str, *, cpu: F, cuda: Callable[..., Tensor], fake: Callable[..., Tensor]) -> F:
    """Register `torch.ops.brgpu.<name>`, with the signature of `cpu`.

    In Triton's interpreter, CPU tensors take the CUDA path, so the same tests cover both.
    `torch.library.custom_op` is avoided because its first call imports the whole compiler stack.

    Args:
        name: The op's name.
        cpu, cuda: The op for tensors on each kind of device.
        fake: A function that returns a tensor of the result's shape and type, for tracing.
    """

    def on_its_card(first: Tensor, *args: Any) -> Tensor:
        _place_triton_cache()
        with torch.cuda.device(first.device):  # Triton launches on the current card
            return cuda(first, *args)

    _LIBRARY.define(name + torch.library.infer_schema(cpu, mutates_args=()))
    _LIBRARY.impl(name, cuda if INTERPRETING else cpu, "CPU")
    _LIBRARY.impl(name, on_its_card, "CUDA")
    _LIBRARY.impl(name, fake, "Meta")
    return cast(F, getattr(torch.ops.brgpu, name).default)


def scratch_bytes(device: torch.device) -> int:
    """Return how much one step should work on: what a CPU's cache holds, or what fills a GPU."""
    return 2**31 if device.type == "cuda" else 2**24


def spare_bytes(device: torch.device) -> int:
    """Return the free memory of a GPU, or 0 for the CPU."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
