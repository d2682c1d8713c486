"""The part of TensorRT that the runtime uses. ONNX Runtime computes the outputs.

Rules, and their sources:

- A profile has 0 <= min <= opt <= max on every axis of every dynamic input, and keeps the fixed
  axes (Python API, `IOptimizationProfile.set_shape`).
- Axes with one name are equal (developer guide, "Named Dimensions"), and a tensor has fewer than
  2^31 elements (NVIDIA/TensorRT #4123).
- `set_input_shape` fails outside the profile. An address is aligned to 256 bytes, and is set for
  every input and output (`NvInferRuntime.h`: `setInputShape`, `setTensorAddress`, `enqueueV3`).
- Buffers are neither changed nor freed until the stream is synchronized (`enqueueV3`).
- A context's own memory is aligned to 256 bytes and holds `device_memory_size_v2` (Python API,
  `IExecutionContext.set_device_memory`).
- One thread at a time uses a context (developer guide, "Threading").
- An engine loads only on its own TensorRT version and compute capability ("Engine Compatibility").
- TF32 is on unless its flag is cleared (`BuilderFlag.TF32`). `Min` and `Max` drop a NaN
  (NVIDIA/TensorRT #4758).

As in TensorRT, a rejected call logs its cause and returns False or None.
"""

import json
import math
import threading
import weakref
from enum import IntEnum
from functools import cache, partial

import numpy as np
import onnx
import onnxruntime
from onnx.helper import make_node

from tests.fake_gpu.device import POISON_BYTE, DeviceMisuseError

ADDRESS_ALIGNMENT_BYTES, MAX_TENSOR_ELEMENT_COUNT = 256, 2**31 - 1
MAGIC = b"ftrt"
BuilderFlag = IntEnum("BuilderFlag", {"TF32": 6})
MemoryPoolType = IntEnum("MemoryPoolType", {"WORKSPACE": 0})
NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1})
ExecutionContextAllocationStrategy = IntEnum("Strategy", {"STATIC": 0, "USER_MANAGED": 2})


class ILogger:
    Severity = IntEnum("Severity", ["INTERNAL_ERROR", "ERROR", "WARNING", "INFO"], start=0)


def report_error(logger, message):
    logger.log(ILogger.Severity.ERROR, message)
    return False


def read_axes(tensor):
    return [axis.dim_param or axis.dim_value for axis in tensor.type.tensor_type.shape.dim]


def find_axis_conflict(declared_axes, shapes):
    """Return a description of a fixed or named axis that `shapes` contradict, if there is one."""
    sizes = {}
    for name, shape in shapes.items():
        if len(shape) != len(declared_axes[name]):
            return f"{name} has {len(shape)} axes"
        for axis, size in zip(declared_axes[name], shape, strict=True):
            if size != (axis if isinstance(axis, int) else sizes.setdefault(axis, size)):
                return f"the axis {axis} of {name} is {size}"
    return None


@cache
def open_session(content):
    """Return a session in which `Min` and `Max` return the operand that is not NaN."""
    model, nodes = onnx.load_from_string(content), []
    for node in model.graph.node:
        if node.op_type in ("Min", "Max"):
            for index, (own, other) in enumerate([node.input[:], node.input[::-1]]):
                node.input[index] = name = f"{node.output[0]}.operand{index}"
                nodes.append(make_node("Equal", [own, own], [f"{name}.is_number"]))
                nodes.append(make_node("Where", [f"{name}.is_number", own, other], [name]))
        nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


class INetworkDefinition:
    content = None


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, model):
        self._network.content = model
        return True


class IOptimizationProfile:
    def __init__(self):
        self.shapes = {}

    def set_shape(self, input, min, opt, max):
        if not np.all(np.diff([[0] * len(min), min, opt, max], axis=0) >= 0):
            raise ValueError(f"Shape provided for {input} is inconsistent: {min}, {opt}, {max}")
        self.shapes[input] = [list(min), list(opt), list(max)]


class IBuilderConfig:
    def __init__(self):
        self.flags, self.profiles = {BuilderFlag.TF32}, []

    def clear_flag(self, flag):
        self.flags.discard(flag)

    def set_memory_pool_limit(self, pool, pool_size):
        assert isinstance(pool_size, int)

    def add_optimization_profile(self, profile):
        self.profiles.append(profile)
        return len(self.profiles) - 1


class Builder:
    def __init__(self, device, logger):
        self._device, self._logger = device, logger

    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        if BuilderFlag.TF32 in config.flags:
            raise DeviceMisuseError("TF32 is on, which rounds the operands of products to 10 bits")
        inputs = onnx.load_from_string(network.content).graph.input
        axes = {tensor.name: read_axes(tensor) for tensor in inputs}
        profile = {
            name: [shape] * 3
            for name, shape in axes.items()
            if all(isinstance(size, int) for size in shape)
        }
        profile |= config.profiles[0].shapes if config.profiles else {}
        if problem := self._find_profile_problem(axes, profile):
            report_error(self._logger, problem)
            return None
        device = self._device
        device.counts["builds"] += 1
        device.built_profiles.append(profile)
        header = [device.tensorrt_version, device.compute_capability, axes, profile]
        return memoryview(MAGIC + json.dumps(header).encode() + b"\0" + network.content)

    def _find_profile_problem(self, axes, profile):
        if profile.keys() != axes.keys():
            return f"The profile and the inputs differ in {profile.keys() ^ axes.keys()}"
        if any(math.prod(shapes[2]) > MAX_TENSOR_ELEMENT_COUNT for shapes in profile.values()):
            return "Tensor volume exceeds (2^31)-1"
        corners = ({name: profile[name][index] for name in profile} for index in range(3))
        return next(filter(None, (find_axis_conflict(axes, corner) for corner in corners)), None)


class Runtime:
    def __init__(self, device, logger):
        self._device, self._logger = device, logger

    def deserialize_cuda_engine(self, serialized_engine):
        header, _, content = bytes(serialized_engine).removeprefix(MAGIC).partition(b"\0")
        device = self._device
        if not header.startswith(b"["):
            report_error(self._logger, "Serialization assertion magicTagRead failed")
        elif (fields := json.loads(header))[0] != device.tensorrt_version:
            report_error(self._logger, "Version tag does not match")
        elif tuple(fields[1]) != device.compute_capability:
            report_error(self._logger, "The engine was generated on an incompatible device")
        else:
            return ICudaEngine(device, self._logger, bytes(serialized_engine), content, *fields[2:])
        return None


class ICudaEngine:
    def __init__(self, device, logger, serialized, content, axes, profile):
        self.device, self.logger, self.axes, self.profile = device, logger, axes, profile
        self._serialized, self.session = serialized, open_session(content)
        self.device_memory_size_v2 = 1 + len(content)  # arbitrary, but different for each engine
        device.engines.add(self)

    def serialize(self):
        return memoryview(self._serialized)

    def create_execution_context(self, strategy=ExecutionContextAllocationStrategy.STATIC):
        return IExecutionContext(self, strategy)


class IExecutionContext:
    def __init__(self, engine, strategy):
        self._engine, self._device, session = engine, engine.device, engine.session
        self._dtypes = {
            tensor.name: np.dtype({"tensor(float)": "f4", "tensor(int32)": "i4"}[tensor.type])
            for tensor in (*session.get_inputs(), *session.get_outputs())
        }
        self._shapes = {name: low for name, (low, _, high) in engine.profile.items() if low == high}
        self._addresses, self._workspace = {}, None
        self._needs_workspace = strategy == ExecutionContextAllocationStrategy.USER_MANAGED
        self._owner, self._pending_count = None, 0

    def _claim(self):
        """A thread owns the context from its first call until its queued work has run."""
        if self._owner not in (None, threading.get_ident()):
            raise DeviceMisuseError("two threads use one execution context")
        self._owner = threading.get_ident()

    def _reject(self, message):
        self._owner = self._owner if self._pending_count else None
        return report_error(self._engine.logger, message)

    def set_input_shape(self, name, shape):
        self._claim()
        minimum, _, maximum = self._engine.profile[name]
        if len(shape) != len(minimum) or np.any(np.diff([minimum, shape, maximum], axis=0) < 0):
            return self._reject(f"{name} {shape} is outside the profile {minimum}..{maximum}")
        self._shapes[name] = list(shape)
        return True

    def set_tensor_address(self, name, memory):
        self._claim()
        if name not in self._dtypes:
            return self._reject(f"there is no tensor {name}")
        if memory % ADDRESS_ALIGNMENT_BYTES:
            return self._reject(f"the address of {name} is not aligned to 256 bytes")
        self._addresses[name] = memory
        return True

    def set_device_memory(self, memory, size):
        self._claim()
        if memory % ADDRESS_ALIGNMENT_BYTES or size < self._engine.device_memory_size_v2:
            raise DeviceMisuseError("the context's memory is misaligned or too small")
        self._workspace = memory, size

    def execute_async_v3(self, stream_handle):
        self._claim()
        if unset := [name for name in self._dtypes if not self._addresses.get(name)]:
            return self._reject(f"the address of {unset[0]} is not set")
        if self._shapes.keys() != self._engine.axes.keys():
            return self._reject("not all input shapes are specified")
        if conflict := find_axis_conflict(self._engine.axes, self._shapes):
            return self._reject(conflict)
        if self._needs_workspace and not self._workspace:
            return self._reject("the context has no device memory")
        stream, buffers = self._device.streams[stream_handle], {}
        for name, address in self._addresses.items():
            buffers[name] = self._reference_block(name, address, stream, name not in self._shapes)
        if self._workspace:
            buffers[None] = self._reference_block("the workspace", self._workspace[0], stream, True)
        self._pending_count += 1
        self._device.counts["enqueues"] += 1
        stream.enqueue(partial(self._run, dict(self._shapes), buffers))
        return True

    def _reference_block(self, name, address, stream, is_write):
        if (block := self._device.find_block(address)) is None:
            raise DeviceMisuseError(f"{name} is not in allocated device memory")
        self._device.record_access(block, stream, is_write)
        return weakref.ref(block), address - block.address

    def _run(self, shapes, buffers):
        def map_tensor(name, shape):
            reference, offset = buffers[name]
            if (block := reference()) is None:
                raise DeviceMisuseError(f"{name} was freed before the stream was synchronized")
            dtype = self._dtypes.get(name, np.dtype("u1"))
            if offset + math.prod(shape) * dtype.itemsize > len(block.memory):
                raise DeviceMisuseError(f"{name} of shape {shape} overruns its allocation")
            return np.ndarray(shape, dtype, block.memory, offset)

        self._pending_count -= 1
        self._owner = self._owner if self._pending_count else None
        if None in buffers:
            map_tensor(None, [self._engine.device_memory_size_v2])[...] = POISON_BYTE
        session = self._engine.session
        values = session.run(None, {name: map_tensor(name, shapes[name]) for name in shapes})
        outputs = dict(zip((tensor.name for tensor in session.get_outputs()), values, strict=True))
        self._device.corrupt_outputs(outputs)
        for name, output in outputs.items():
            map_tensor(name, output.shape)[...] = output


def create_attributes(device):
    return {
        "__version__": device.tensorrt_version,
        "Builder": partial(Builder, device),
        "Runtime": partial(Runtime, device),
        "BuilderFlag": BuilderFlag,
        "ExecutionContextAllocationStrategy": ExecutionContextAllocationStrategy,
        "ILogger": ILogger,
        "MemoryPoolType": MemoryPoolType,
        "NetworkDefinitionCreationFlag": NetworkDefinitionCreationFlag,
        "OnnxParser": OnnxParser,
    }
