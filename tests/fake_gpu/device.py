"""The fake's memory and streams.

Rules, and their sources:

- An allocation is aligned to 512 bytes and uninitialized, and an empty one has the address 0. A
  freed block returns to the pool at once, whatever is still queued (CuPy, `cupy/cuda/memory.pyx`).
- Work on a non-blocking stream is not ordered against any other stream, the default one included
  (CUDA Runtime API, "Stream synchronization behavior").
- Each thread has its own current stream (CuPy's user guide, "Current Stream").
"""

import itertools
import threading
import weakref
from bisect import bisect_right, insort
from collections import Counter

import numpy as np

ALLOCATION_ALIGNMENT_BYTES = 512
POISON_BYTE = 0xFF  # NaN as a float, and -1 as an index


class DeviceMisuseError(BaseException):
    """Undefined behaviour on a real card. No `except Exception` of the runtime can hide it."""


class Block:
    """One allocation. `last_write` is the stream and the sequence number of its latest write."""

    def __init__(self, device, size):
        storage = np.full(size + ALLOCATION_ALIGNMENT_BYTES, POISON_BYTE, np.uint8)
        start = -storage.ctypes.data % ALLOCATION_ALIGNMENT_BYTES
        self.memory = storage[start : start + size]
        self.address, self.last_write = storage.ctypes.data + start, None
        device.register_block(self)


class Stream:
    """Engines run only when the stream is synchronized, or when CuPy works on the same stream."""

    def __init__(self, device, handle):
        self.ptr, self.synchronized_sequence = handle, 0
        self._device, self._queue, self._lock = device, [], threading.RLock()

    def enqueue(self, work):
        with self._lock:
            self._queue.append(work)

    def flush(self):
        with self._lock:
            while self._queue:
                self._queue.pop(0)()

    def synchronize(self):
        sequence = next(self._device.sequence)
        self.flush()
        self.synchronized_sequence = max(self.synchronized_sequence, sequence)
        self._device.counts["synchronizations"] += 1

    def __enter__(self):
        self._device.get_stream_stack().append(self)
        return self

    def __exit__(self, *_):
        self._device.get_stream_stack().pop()


class Device:
    """A Jetson Orin Nano, unless the arguments say otherwise.

    Attributes:
        counts: of builds, enqueues, synchronizations, transfers and transferred bytes.
        built_profiles: for each build, the minimum, optimum and maximum shape of each input.
        engines: those that are loaded.
        corrupt_outputs: a test may set it to a function that changes an engine's outputs, which it
            gets by name.
    """

    def __init__(self, name="Orin", compute_capability=(8, 7), tensorrt_version="10.3.0"):
        self.name, self.compute_capability = name, compute_capability
        self.tensorrt_version, self.memory_bytes = tensorrt_version, 8 * 2**30
        self.counts, self.built_profiles, self.engines = Counter(), [], weakref.WeakSet()
        self.corrupt_outputs = lambda outputs: None
        self.sequence, self.streams = itertools.count(1), {0: Stream(self, 0)}
        self.allocated_bytes = self.peak_bytes = 0
        self._addresses, self._blocks, self._freed = [], {}, []
        self._lock, self._thread_state = threading.Lock(), threading.local()

    def create_stream(self, non_blocking=False):
        assert non_blocking, "the fake models only non-blocking streams"
        stream = Stream(self, next(self.sequence))
        self.streams[stream.ptr] = stream
        return stream

    def get_stream_stack(self):
        return vars(self._thread_state).setdefault("stack", [self.streams[0]])

    def get_current_stream(self):
        return self.get_stream_stack()[-1]

    def register_block(self, block):
        with self._lock:
            while self._freed:
                address, memory = self._freed.pop()
                self._addresses.pop(bisect_right(self._addresses, address) - 1)
                del self._blocks[address]
                self.allocated_bytes -= len(memory)
            insort(self._addresses, block.address)
            self._blocks[block.address] = weakref.ref(block)
            self.allocated_bytes += len(block.memory)
            self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        weakref.finalize(block, self._free_block, block.address, block.memory).atexit = False
        if self.allocated_bytes > self.memory_bytes:
            raise MemoryError

    def _free_block(self, address, memory):
        """The garbage collector may call this within `_lock`, so the tables are updated later."""
        memory[...] = POISON_BYTE
        self._freed.append((address, memory))

    def find_block(self, address, size=0):
        """Return the live allocation that holds these bytes, or None."""
        with self._lock:
            index = bisect_right(self._addresses, address) - 1
            block = self._blocks[self._addresses[index]]() if index >= 0 else None
        return block if block and address + size <= block.address + len(block.memory) else None

    def record_access(self, block, stream, is_write):
        """Raise DeviceMisuseError if another stream's write to `block` may still be running."""
        writer, sequence = block.last_write or (stream, 0)
        if writer is not stream and sequence > writer.synchronized_sequence:
            raise DeviceMisuseError("a buffer was used before its writer's stream was synchronized")
        if is_write:
            block.last_write = stream, next(self.sequence)
