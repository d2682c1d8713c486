"""What the package `fidnet_export` uses of the runtime, besides `training_api`."""

from fidnet_runtime.backends import open_unchecked
from fidnet_runtime.backends.onnxruntime import open_cpu_session
from fidnet_runtime.backends.tensorrt.export import describe_missing_builder, export_engine
from fidnet_runtime.bands.scaling import UNIT_LIMIT
from fidnet_runtime.calibration.camera_file import Camera
from fidnet_runtime.core.atomic import check_destination
from fidnet_runtime.inference.rows import InputRows
from fidnet_runtime.inference.sequence import PipelineSequence
from fidnet_runtime.inference.tile_layout import round_to_cells
from fidnet_runtime.io import open_cube
from fidnet_runtime.model.camera_graph import (
    CAMERA_INPUT_NAME,
    CAMERA_OUTPUT_NAME,
    MIN_PARITY_DB,
    CameraProbe,
    create_probe_input,
    read_exported_file,
    select_probe_samples,
)
from fidnet_runtime.model.contract import Contract, TensorContract
from fidnet_runtime.model.engine_file import ENGINE_SUFFIXES
from fidnet_runtime.model.file import INPUT_NAME, OUTPUT_NAME, ModelFile, Probe, to_metadata
from fidnet_runtime.model.graphs import GRAPH_DIRECTORY, GRAPHS, get_dtype, resolve_shape
from fidnet_runtime.model.tile_rules import round_up
from fidnet_runtime.pipeline.selection import create_pipeline
from fidnet_runtime.tiling.tiles import Tiling

__all__ = [
    "CAMERA_INPUT_NAME",
    "CAMERA_OUTPUT_NAME",
    "ENGINE_SUFFIXES",
    "GRAPHS",
    "GRAPH_DIRECTORY",
    "INPUT_NAME",
    "MIN_PARITY_DB",
    "OUTPUT_NAME",
    "UNIT_LIMIT",
    "Camera",
    "CameraProbe",
    "Contract",
    "InputRows",
    "ModelFile",
    "PipelineSequence",
    "Probe",
    "TensorContract",
    "Tiling",
    "check_destination",
    "create_pipeline",
    "create_probe_input",
    "describe_missing_builder",
    "export_engine",
    "get_dtype",
    "open_cpu_session",
    "open_cube",
    "open_unchecked",
    "read_exported_file",
    "resolve_shape",
    "round_to_cells",
    "round_up",
    "select_probe_samples",
    "to_metadata",
]
