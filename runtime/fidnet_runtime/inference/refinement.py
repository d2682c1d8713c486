"""Further E-steps for the few pixels that have several large outliers.

The largest outlier of a pixel hides the next one, so each step uncovers only some of them.
"""

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine, Tensors
from fidnet_runtime.core.devices import to_device, to_host

MAX_CONVERGED_CHANGE_SIGMA = 15.0  # the sum over a pixel's bands of what one step moved them by
MAX_UNCONVERGED_FRACTION = 0.03  # of the pixels; those that moved most are taken
MAX_STEP_COUNT = 8
PIXELS_PER_ROW = 32


def refine_unconverged_pixels(engine: GraphEngine, state: Tensors, parameters: Tensors) -> None:
    """Update `state`, the inputs and outputs of the repair graph, at the pixels that still move."""
    change = to_host(state["change"])[:, 0]
    index = np.flatnonzero(change > MAX_CONVERGED_CHANGE_SIGMA)
    limit = max(PIXELS_PER_ROW * 4, int(MAX_UNCONVERGED_FRACTION * change.size))
    if not len(index := index[np.argsort(-change.ravel()[index])[:limit]]):
        return
    # Each pixel is taken with its two neighbours, which the graph compares it with.
    padded = np.resize(index, (-(-len(index) // PIXELS_PER_ROW), PIXELS_PER_ROW))
    host_rows, columns = np.divmod(padded.repeat(3, axis=1), change.shape[1])
    columns = abs(columns + np.resize([-1, 0, 1], columns.shape[1]))
    columns = np.where(columns < change.shape[1], columns, change.shape[1] - 2)
    rows, columns = (
        to_device(array, like=state["filled"], dtype=np.intp) for array in (host_rows, columns)
    )
    tensors = {
        name: engine.to_device(state[name][rows, :, columns].swapaxes(1, 2))
        for name in ("observed", "prior", "pixel_mask", "filled", "weight")
    }
    first_weight = tensors["weight"]
    for _ in range(MAX_STEP_COUNT):
        previous = {"previous_filled": tensors["filled"], "previous_weight": tensors["weight"]}
        tensors |= engine.run("repair", **(parameters | tensors), **previous)
        if to_host(tensors["change"])[..., 1::3].max() < MAX_CONVERGED_CHANGE_SIGMA / 5:
            break
    for name in ("filled", "weight"):
        state[name][rows[:, 1::3], :, columns[:, 1::3]] = tensors[name][..., 1::3].swapaxes(1, 2)
    gained = to_host(tensors["weight"] - first_weight)[..., 1::3].swapaxes(1, 2)
    row_weight_sums = np.array(to_host(state["row_weight_sums"]))
    np.add.at(
        row_weight_sums,
        index // change.shape[1],
        gained.reshape(-1, gained.shape[2])[: len(index)],
    )
    state["row_weight_sums"] = engine.to_device(row_weight_sums)
