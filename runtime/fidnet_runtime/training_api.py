"""What the package `fidnet` uses of the runtime, besides its documented names."""

from fidnet_runtime.backends import BACKEND_NAMES
from fidnet_runtime.backends.base import MAX_BATCH_SIZE, balance_batch_size, run_in_batches
from fidnet_runtime.backends.graph_engine import GraphCall, GraphEngine
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.core.arrays import (
    DEFAULT_LAYOUT,
    LAYOUTS,
    Array,
    Float32Array,
    check_size,
    to_bands_first,
)
from fidnet_runtime.core.atomic import is_store, remove_partial_files, write_atomically
from fidnet_runtime.core.errors import NonFiniteError, require_extra, summarize_error
from fidnet_runtime.core.nodata import to_float_with_nan
from fidnet_runtime.core.resources import count_cpu_cores
from fidnet_runtime.core.thresholds import (
    CONFIRMED_THRESHOLD_SIGMA,
    MEMBER_THRESHOLD_SIGMA,
    MIN_RESTORED_SIGMA,
    PIXEL_THRESHOLD_SIGMA,
    RESTORATION_RAMP_SIGMA,
    SAMPLE_THRESHOLD_SIGMA,
    SIGMAS_PER_UNIT,
    WINDOW_THRESHOLD_SIGMA,
)
from fidnet_runtime.estimation.images import apply_spectral_matrix, blur_images
from fidnet_runtime.estimation.subspace import MIN_COMPONENT_COUNT
from fidnet_runtime.inference.spatial import choose_level_sigma
from fidnet_runtime.inference.tile_layout import build_tile_filters
from fidnet_runtime.io import open_cube
from fidnet_runtime.io.axis_order import check_axis_order
from fidnet_runtime.io.masking import NodataMasker
from fidnet_runtime.model.file import DEFAULT_MODEL, Domain
from fidnet_runtime.model.graphs import CELL_SIDE, GRAPHS
from fidnet_runtime.model.tile_rules import TileRules
from fidnet_runtime.pipeline.analysis import Analysis, analyze_section
from fidnet_runtime.pipeline.section import Section, gather_images

__all__ = [
    "BACKEND_NAMES",
    "CELL_SIDE",
    "CONFIRMED_THRESHOLD_SIGMA",
    "DEFAULT_LAYOUT",
    "DEFAULT_MODEL",
    "GRAPHS",
    "LAYOUTS",
    "MAX_BATCH_SIZE",
    "MEMBER_THRESHOLD_SIGMA",
    "MIN_COMPONENT_COUNT",
    "MIN_RESTORED_SIGMA",
    "PATH",
    "PIXEL_THRESHOLD_SIGMA",
    "RESTORATION_RAMP_SIGMA",
    "SAMPLE_THRESHOLD_SIGMA",
    "SIGMAS_PER_UNIT",
    "WINDOW_THRESHOLD_SIGMA",
    "Analysis",
    "Array",
    "Command",
    "Domain",
    "Float32Array",
    "GraphCall",
    "GraphEngine",
    "NodataMasker",
    "NonFiniteError",
    "Section",
    "TileRules",
    "analyze_section",
    "apply_spectral_matrix",
    "balance_batch_size",
    "blur_images",
    "build_tile_filters",
    "check_axis_order",
    "check_size",
    "choose_level_sigma",
    "count_cpu_cores",
    "format_table",
    "gather_images",
    "is_store",
    "open_cube",
    "remove_partial_files",
    "require_extra",
    "run_in_batches",
    "summarize_error",
    "to_bands_first",
    "to_float_with_nan",
    "write_atomically",
]
