"""The pipeline's graphs on TensorRT. Their profiles follow from their signatures."""

from collections.abc import Mapping

from fidnet_runtime.backends.graph_engine import GraphCall, GraphEngine, choose_gpu_block_size
from fidnet_runtime.backends.tensorrt.executor import Engine, Executor
from fidnet_runtime.backends.tensorrt.library import Profile
from fidnet_runtime.core.errors import BackendError
from fidnet_runtime.model.graphs import (
    CELL_SIDE,
    GRAPHS,
    AxisRanges,
    Shape,
    read_graph,
    resolve_shape,
)


def derive_profile(name: str, ranges: AxisRanges) -> Profile:
    """Return the profile of the graph `name`, with its split axis limited to one block.

    Every derived axis grows with the axes in `ranges`, so the corners bound every shape between.
    """
    signature = GRAPHS[name]
    minimum, typical, maximum = (
        {axis: sizes[index] for axis, sizes in ranges.items()} for index in range(3)
    )
    if signature.has_cells:
        minimum |= {"rows": CELL_SIDE, "columns": CELL_SIDE}
    if axis := signature.split_axis:
        block_size = choose_gpu_block_size(signature, maximum)
        maximum[axis] = min(maximum[axis], block_size) + sum(signature.halo)
        typical[axis] = min(typical[axis], maximum[axis])
    return {
        tensor: [resolve_shape(axes, corner) for corner in (minimum, typical, maximum)]
        for tensor, axes in signature.inputs.items()
    }


class TensorRTGraphs(GraphEngine):
    """Runs only the engines that `prepare` has loaded, so no build can delay a row."""

    on_gpu = True

    def __init__(self, executor: Executor) -> None:
        super().__init__()
        self._executor = executor
        self._engines: dict[str, list[tuple[Engine, Profile]]] = {name: [] for name in GRAPHS}

    def prepare(self, name: str, ranges: AxisRanges) -> str:
        profile = derive_profile(name, ranges)
        engine = self._executor.load_onnx(name, read_graph(name), profile)
        # The newest comes first, so that the self-check runs it.
        others = [entry for entry in self._engines[name] if entry[0] != engine]
        self._engines[name] = [(engine, profile), *others]
        return engine.digest

    def _select_engine(self, name: str, shapes: Mapping[str, Shape]) -> tuple[Engine, Profile]:
        for engine, profile in self._engines[name]:
            if all(
                size <= limit
                for tensor, shape in shapes.items()
                for size, limit in zip(shape, profile[tensor][2], strict=True)
            ):
                return engine, profile
        raise BackendError(f"no engine of the graph {name} takes {shapes}; use `device='cpu'`")

    def _choose_block_size(self, name: str, sizes: Mapping[str, int]) -> int:
        signature = GRAPHS[name]
        shapes = {tensor: resolve_shape(axes, sizes) for tensor, axes in signature.inputs.items()}
        for tensor in signature.block_divisors.keys() & shapes:
            shapes[tensor] = (1, *shapes[tensor][1:])
        profile = self._select_engine(name, shapes)[1]
        maximum = signature.bind_axes({tensor: profile[tensor][2] for tensor in profile})
        return maximum[str(signature.split_axis)] - sum(signature.halo)

    def _execute(self, name: str, call: GraphCall) -> None:
        shapes = {key: array.shape for key, array in call.inputs.items()}
        self._executor.run(self._select_engine(name, shapes)[0], [call])
