"""A stand-in for CuPy on two devices, with NumPy supplying the values. It checks logic and transfers, and not CUDA.

Like CuPy, it refuses to mix host and device arrays, has a current device for each thread, gives its arrays no
`__index__`, and turns every float32 NaN that it computes into 0x7fffffff. It knows only the calls that are listed here.
"""

import sys
import threading
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from weakref import WeakValueDictionary

import numpy as np
import xgboost

from twocutoff_polars._runtime import device

# Each name with its keywords. Before adding one, see that CuPy has it.
UFUNCS = "exp fmax isnan log log1p logaddexp matmul maximum minimum multiply negative reciprocal rint sqrt subtract"
PLAIN = "argsort clip concatenate einsum empty empty_like flatnonzero full interp ones ones_like reshape tile"
FUNCTIONS = {
    **dict.fromkeys(UFUNCS.split(), "out"),
    **dict.fromkeys([*PLAIN.split(), "bincount", "where", "zeros"], ""),
    **dict.fromkeys(["max", "sum"], "axis keepdims"),
    **dict.fromkeys(["stack", "take"], "axis"),
    **dict.fromkeys(["arange", "cumsum"], "dtype"),
    "average": "weights",
    "copyto": "where",
    "unique": "return_inverse",
}
METHODS = {
    **dict.fromkeys(["T", "mT", "dtype", "ndim", "shape", "size"], ""),
    **dict.fromkeys(["all", "any", "astype", "compress", "copy", "ravel", "reshape", "take", "view"], ""),
    **dict.fromkeys(["max", "mean", "min"], "axis keepdims"),
    "clip": "out",
    "sum": "axis dtype",
}

MOVED = []  # the size of each array that crossed, either way
CURRENT = threading.local()


def cupy_error(name, text, base=RuntimeError):
    return type(name, (base,), {"__module__": "cupy_backends.cuda"})(text)


def current_device():
    return getattr(CURRENT, "device", 0)


@contextmanager
def using_device(number):
    before, CURRENT.device = current_device(), number
    try:
        yield
    finally:
        CURRENT.device = before


class Pool:
    def __init__(self):
        self.limit, self.largest, self.alive = 0, 0, WeakValueDictionary()

    def set_limit(self, size):
        self.limit = size

    def used_bytes(self):
        return sum(data.nbytes for data in self.alive.values())

    def free_all_blocks(self):
        pass

    def allocate(self, data):
        if data.base is None:
            self.alive[id(data)], self.largest = data, max(self.largest, data.nbytes)
        if self.limit and self.used_bytes() > self.limit:
            raise cupy_error("OutOfMemoryError", f"Out of memory allocating {data.nbytes} bytes", MemoryError)


def inner(value):
    if isinstance(value, list | tuple):
        return type(value)(map(inner, value))
    if isinstance(value, dict):
        return {name: inner(item) for name, item in value.items()}
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("a host array met a device array")
    if isinstance(value, OnDevice) and value.device != current_device():
        raise ValueError("an array was used while another device was current")
    return value.data if isinstance(value, OnDevice) else value


def outer(value):
    if isinstance(value, tuple):
        return tuple(map(outer, value))
    return OnDevice(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def on_device(function, keywords=None):
    def call(*args, **kwargs):
        if keywords is not None and (unknown := kwargs.keys() - keywords.split()):
            raise TypeError(f"the stand-in's {function.__name__} does not take {unknown}")
        result = function(*inner(args), **inner(kwargs))
        if isinstance(function, np.ufunc) and result.dtype == np.float32 and result.ndim:
            result.view(np.uint32)[np.isnan(result)] = 0x7FFFFFFF
        return outer(result)

    return call


def listed(owner, known, name):
    if name not in known:
        raise AttributeError(f"the stand-in has no {name}")
    found = getattr(owner, name)
    return on_device(found, known[name]) if callable(found) else outer(found)


class OnDevice(np.lib.mixins.NDArrayOperatorsMixin):
    __cuda_array_interface__ = None

    def __init__(self, data):
        sys.modules["cupy"].get_default_memory_pool().allocate(data)
        self.data, self.device = data, current_device()

    def get(self):
        MOVED.append(self.data.size)
        return self.data.copy()

    def __array__(self, *args, **kwargs):
        raise TypeError("a device array was read on the host")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return on_device(ufunc, "out")(*args, **kwargs) if method == "__call__" else NotImplemented

    def __getattr__(self, name):
        return listed(self.data, METHODS, name)


for name in ("getitem", "setitem", "len", "bool", "int", "float"):
    setattr(OnDevice, f"__{name}__", on_device(getattr(np.ndarray, f"__{name}__")))


def asarray(array):
    if isinstance(array, OnDevice):
        return array
    MOVED.append(np.size(array))
    return OnDevice(np.array(array))


def stand_in(monkeypatch):
    """As if CUDA had started. XGBoost takes the stand-in's arrays, and runs on the CPU."""
    cupy, pool = ModuleType("cupy"), Pool()
    cupy.__getattr__, cupy.asarray = partial(listed, np, FUNCTIONS), asarray
    cupy.get_default_memory_pool = lambda: pool
    cupy.cuda = SimpleNamespace(runtime=SimpleNamespace(getDevice=current_device), Device=using_device)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(device, "gpu_problem", cache(lambda: None))
    device.gpu_problem()

    def patch(owner, name, wrap):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: wrap(real)(*args, **kwargs))

    def as_given(function):
        """XGBoost takes arrays of the host too, and answers in kind."""

        def call(*args, **kwargs):
            moved = any(isinstance(given, OnDevice) for given in (*args, *kwargs.values()))
            return (on_device(function) if moved else function)(*args, **kwargs)

        return call

    for name in ("DMatrix", "QuantileDMatrix"):
        patch(xgboost, name, as_given)
    for name in ("boost", "inplace_predict"):
        patch(xgboost.Booster, name, as_given)
    patch(
        xgboost.Booster,
        "__init__",
        lambda real: lambda self, p=(), *rest, **named: real(self, dict(p, device="cpu"), *rest, **named),
    )
    return cupy
