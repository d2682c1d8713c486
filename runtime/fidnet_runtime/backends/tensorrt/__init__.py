"""TensorRT. `Executor` runs every engine: the network's, the graphs' and a camera's."""
