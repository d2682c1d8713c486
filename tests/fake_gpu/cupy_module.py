"""The part of CuPy that the runtime uses. An array is not a NumPy array, and never becomes one.

Rules, and their sources in CuPy:

- `__array__` raises TypeError (`cupy/_core/core.pyx`).
- A kernel takes CuPy arrays and scalars, and no NumPy array (`cupy/_core/_kernel.pyx`). Host arrays
  and lists may serve as indices (`cupy/_core/_routines_indexing.pyx`).
- NumPy's functions dispatch to CuPy's of the same name, if it has one (`__array_function__` in
  `core.pyx`). `subok` is not supported (`cupy/_creation/basic.py`).
- Of the methods of a ufunc, `add.at` is used, which takes floats (`ufunc.at` in `_kernel.pyx`).
- A reduction returns a 0-d array (the user guide, "Differences between CuPy and NumPy").
- `get(out=...)` needs an array of the same shape and type (`core.pyx`).
"""

from functools import partialmethod
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.fake_gpu.device import Block

DLPACK_CUDA = 2
# Check that CuPy 13.4 has a function or a method before adding it.
CREATION_FUNCTIONS = {"arange", "asarray", "empty", "zeros"}
FUNCTIONS = set(
    """amax broadcast_to clip concatenate copyto diff count_nonzero einsum empty_like flatnonzero
    full_like moveaxis nan_to_num nanmin nansum nonzero quantile roll sort stack unique where
    zeros_like""".split()  # noqa: SIM905
)
METHODS = set(
    """all any argmax astype clip copy max mean min ravel reshape sum swapaxes take
    transpose""".split()  # noqa: SIM905
)
HOST_ATTRIBUTES = {"dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides"}


class DeviceArray(NDArrayOperatorsMixin):
    __module__, __array_priority__ = "cupy", 100

    def __init__(self, device, values, block):
        self._device, self._values, self._block = device, values, block

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __dlpack_device__(self):
        return DLPACK_CUDA, 0

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name):
        if name in HOST_ATTRIBUTES:
            return getattr(self._values, name)
        if name in METHODS:
            return lambda *args, **kwargs: self._launch(
                getattr(np.ndarray, name), (self, *args), kwargs
            )
        raise AttributeError(name)

    @property
    def T(self):  # noqa: N802
        return self.transpose()

    @property
    def data(self):
        return SimpleNamespace(ptr=self._values.ctypes.data if self.size else 0)

    @property
    def device(self):
        return SimpleNamespace(id=0)

    def get(self, out=None):
        stream = self._device.get_current_stream()
        self._device.record_access(self._block, stream, is_write=False)
        stream.synchronize()
        self._device.counts.update(downloads=1, downloaded_bytes=self.nbytes)
        if out is None:
            return self._values.copy()
        if (out.shape, out.dtype) != (self.shape, self.dtype) or not out.flags.c_contiguous:
            raise ValueError("`out` must be contiguous, with the array's shape and type")
        out[...] = self._values
        return out

    def _convert_scalar(self, scalar_type):
        return scalar_type(self.get())

    __bool__ = partialmethod(_convert_scalar, bool)
    __float__ = partialmethod(_convert_scalar, float)
    __int__ = partialmethod(_convert_scalar, int)

    def __getitem__(self, index):
        index = self._upload_index(index)
        # With an ellipsis, one element is a 0-d view.
        suffix = () if any(part is ... for part in index) else (...,)
        return self._launch(np.ndarray.__getitem__, (self, index + suffix), {})

    def __setitem__(self, index, value):
        self._launch(np.ndarray.__setitem__, (self, self._upload_index(index), value), {}, [self])

    def _upload_index(self, index):
        return tuple(
            upload(self._device, part) if isinstance(part, np.ndarray | list) else part
            for part in (index if isinstance(index, tuple) else (index,))
        )

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if (ufunc, method) == (np.add, "at"):
            return self._launch(np.add.at, inputs, options, inputs[:1])
        if method != "__call__" or "where" in options:
            return NotImplemented
        return self._launch(ufunc, inputs, options, options.get("out", ()))

    def __array_function__(self, function, _, arguments, options):
        name = function.__name__
        if name == "asarray":
            return upload(self._device, *arguments, **options)
        if name in CREATION_FUNCTIONS:
            return create_array(self._device, function(*arguments, **options), name != "empty")
        if name not in FUNCTIONS or "subok" in options:
            return NotImplemented
        if name == "empty_like":
            values = function(arguments[0]._values, *arguments[1:], **options)
            return create_array(self._device, values, is_initialized=False)
        return self._launch(function, arguments, options, arguments[:1] if name == "copyto" else ())

    def _launch(self, function, arguments, options, targets=()):
        """Run a NumPy function as a kernel on the current stream, or return the view it makes."""
        device, operands = self._device, []
        stream = device.get_current_stream()
        stream.flush()
        options = {key: unwrap_operands(value, operands) for key, value in options.items()}
        result = function(*unwrap_operands(arguments, operands), **options)
        if isinstance(result, np.ndarray) and not targets:
            for operand in operands:
                if result is operand._values:
                    return operand
                if np.may_share_memory(result, operand._block.memory):
                    return DeviceArray(device, result, operand._block)
        for operand in operands:
            is_write = any(operand is target for target in targets)
            device.record_access(operand._block, stream, is_write)
        device.counts["kernels"] += 1
        if result is None or targets:
            return None if result is None else targets[0]
        if isinstance(result, tuple):
            return tuple(create_array(device, part) for part in result)
        return create_array(device, np.asarray(result))


def unwrap_operands(value, operands):
    """Return `value` with each device array as its NumPy view, and append those to `operands`."""
    if isinstance(value, DeviceArray):
        operands.append(value)
        return value._values
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if type(value) in (list, tuple):
        return type(value)([unwrap_operands(item, operands) for item in value])
    return value


def create_array(device, values, is_initialized=True):
    """Return a new allocation with the shape, type and axis order of `values`."""
    if not values.dtype.isnative or values.dtype.kind not in "biuf" or values.itemsize > 8:
        raise ValueError(f"Unsupported dtype {values.dtype}")
    block, strides = Block(device, values.nbytes), np.empty_like(values, subok=False).strides
    array = np.ndarray(values.shape, values.dtype, block.memory, strides=strides)
    if is_initialized:
        array[...] = values
        device.record_access(block, device.get_current_stream(), is_write=True)
    return DeviceArray(device, array, block)


def upload(device, values, dtype=None):
    if isinstance(values, DeviceArray):
        return values.astype(dtype or values.dtype, copy=False)
    values = np.asarray(values, dtype)
    device.counts.update(uploads=1, uploaded_bytes=values.nbytes)
    return create_array(device, values)


def create_attributes(device):
    pool = SimpleNamespace(free_all_blocks=lambda: None)
    return {
        "ndarray": DeviceArray,
        "asarray": lambda values, dtype=None: upload(device, values, dtype),
        "empty": lambda shape, dtype=float: create_array(device, np.empty(shape, dtype), False),
        "from_dlpack": lambda array: array[...],
        "get_default_memory_pool": lambda: pool,
        "cuda": SimpleNamespace(
            Stream=device.create_stream, get_current_stream=device.get_current_stream
        ),
    }
