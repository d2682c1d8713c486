"""The fake GPU rejects each misuse that a card would, and has TensorRT's own interface."""

import inspect
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto, helper

from fidnet_runtime import BackendError
from fidnet_runtime.backends.tensorrt.library import load_library
from tests.fake_gpu import DeviceMisuseError, tensorrt_module
from tests.support import load_real_tensorrt, needs_tensorrt

PROFILE = dict.fromkeys("ab", ((1,), (64,), (128,)))


def create_minimum_graph():
    a, b, c = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"]) for name in "abc")
    graph = helper.make_graph([helper.make_node("Min", ["a", "b"], ["c"])], "min", [a, b], [c])
    opsets = [helper.make_opsetid("", 18)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


@pytest.fixture
def bound(device):
    """A context of c = min(a, b), with valid shapes and buffers."""
    library, cupy = load_library(), sys.modules["cupy"]
    serialized = library.build_engine(create_minimum_graph(), PROFILE)
    engine = library.module.Runtime(library.logger).deserialize_cuda_engine(serialized)
    context, stream = engine.create_execution_context(), cupy.cuda.Stream(non_blocking=True)
    values = {"a": np.nan, "b": 1, "c": 0}
    buffers = {name: cupy.asarray(np.full(128, values[name], "f4")) for name in values}
    cupy.cuda.get_current_stream().synchronize()
    assert all(context.set_input_shape(name, (128,)) for name in "ab")
    assert all(context.set_tensor_address(name, buffers[name].data.ptr) for name in buffers)
    return SimpleNamespace(context=context, stream=stream, buffers=buffers, library=library)


def test_work_is_deferred_and_min_drops_nan(bound):
    assert bound.context.execute_async_v3(bound.stream.ptr)
    with pytest.raises(DeviceMisuseError, match="before its writer's stream was synchronized"):
        bound.buffers["c"].get()
    bound.stream.synchronize()
    assert (bound.buffers["c"].get() == 1).all()


def test_invalid_shapes_and_addresses_are_rejected(bound):
    context, pop_error = bound.context, bound.library.pop_error
    assert not context.set_input_shape("a", (129,))
    assert "outside the profile" in pop_error()
    assert not context.set_tensor_address("a", bound.buffers["a"][1:].data.ptr)
    assert "aligned" in pop_error()
    assert context.set_input_shape("a", (5,))
    assert not context.execute_async_v3(bound.stream.ptr)
    assert "the axis n" in pop_error()
    assert context.set_tensor_address("c", 0)
    assert not context.execute_async_v3(bound.stream.ptr)
    assert "not set" in pop_error()


def test_a_freed_input_is_poisoned_and_detected(bound):
    memory = bound.buffers["b"]._values
    assert bound.context.execute_async_v3(bound.stream.ptr)
    del bound.buffers["b"]
    assert np.isnan(memory).all()
    with pytest.raises(DeviceMisuseError, match="b was freed"):
        bound.stream.synchronize()


def test_an_overrun_is_detected(bound):
    bound.context.set_tensor_address("c", bound.buffers["c"][64:].data.ptr)
    bound.context.execute_async_v3(bound.stream.ptr)
    with pytest.raises(DeviceMisuseError, match="overruns"):
        bound.stream.synchronize()


def test_an_input_that_another_stream_is_writing_is_detected(bound):
    bound.buffers["a"][...] = 2
    with pytest.raises(DeviceMisuseError, match="synchronized"):
        bound.context.execute_async_v3(bound.stream.ptr)


def test_a_second_thread_cannot_use_a_busy_context(bound):
    with ThreadPoolExecutor(1) as pool, pytest.raises(DeviceMisuseError, match="two threads"):
        pool.submit(bound.context.set_input_shape, "a", (3,)).result()


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        ({"a": PROFILE["a"]}, "differ in"),
        (PROFILE | {"b": ((1,), (64,), (99,))}, "the axis n"),
        (dict.fromkeys("ab", ((1,), (64,), (2**31,))), "exceeds"),
    ],
)
def test_an_invalid_profile_does_not_build(device, profile, cause):
    with pytest.raises(BackendError, match=cause):
        load_library().build_engine(create_minimum_graph(), profile)


@pytest.mark.parametrize(
    "operation",
    [
        np.asarray,
        np.median,
        np.fmin.reduce,
        lambda array: array + np.ones(4),
        lambda array: np.concatenate([array, np.ones(4)]),
        lambda array: array.__setitem__(..., np.ones(4)),
    ],
)
def test_numpy_is_refused_on_device_arrays(device, operation):
    with pytest.raises(TypeError):
        operation(sys.modules["cupy"].asarray(np.ones(4)))


@needs_tensorrt
def test_each_method_has_the_name_and_the_parameters_of_tensorrts():
    real = load_real_tensorrt().module
    fakes = [
        (name, fake)
        for name, fake in vars(tensorrt_module).items()
        if inspect.isclass(fake) and hasattr(real, name)
    ]
    assert len(fakes) > 10
    for class_name, fake in fakes:
        for member in getattr(fake, "__members__", ()):
            assert hasattr(getattr(real, class_name), member)
        for name, method in vars(fake).items():
            if inspect.isfunction(method) and not name.startswith("_"):
                declared = getattr(getattr(real, class_name), name).__doc__
                for parameter in list(inspect.signature(method).parameters)[1:]:
                    assert f"{parameter}: " in declared, (class_name, name)
