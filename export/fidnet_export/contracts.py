"""The contract of each kind of exported graph."""

from fidnet_runtime import ModelInfo
from fidnet_runtime.export_api import (
    CAMERA_INPUT_NAME,
    CAMERA_OUTPUT_NAME,
    INPUT_NAME,
    OUTPUT_NAME,
    Camera,
    Contract,
    TensorContract,
)
from fidnet_runtime.training_api import SIGMAS_PER_UNIT

OVERLAP_ROWS = 8


def describe_network(info: ModelInfo) -> Contract:
    shape = ("batch", info.training_bands if info.folded else info.domain, "rows", "columns")
    sizes = f"Rows and columns are multiples of {info.size_multiple}"
    if info.domain == "bands":
        meaning = "a cube scaled to 0 to 1"
        usage = f"{sizes}; tiles near {info.training_tile} x {info.training_tile} do best."
    else:
        meaning = (
            "a tile's principal components after whitening, less their means, with noise of "
            f"sigma {1 / SIGMAS_PER_UNIT:g} and large values compressed"
        )
        usage = (
            f"{sizes}. This network does not take cubes: use it with fidnet denoise --model, or "
            "make a file that takes cubes with fidnet fit and fidnet-export --camera."
        )
    output = TensorContract(OUTPUT_NAME, shape, "the same, denoised")
    return Contract(TensorContract(INPUT_NAME, shape, meaning), output, usage)


def describe_camera(camera: Camera, row_count: int) -> Contract:
    shape, calibration = (row_count, *camera.frame_shape), camera.calibration
    source, result = "values in the unit of the fitted cubes", "the same, denoised"
    if calibration:
        source = "the camera's counts, unscaled"
        if calibration.exposure > 0:
            source += f", at an integration time of {calibration.exposure:g}"
        unit = "counts above the dark level" if (calibration.gain == 1).all() else "reflectance"
        result = f"denoised {unit}; infinity where saturated, and NaN where uncalibrated"
    return Contract(
        TensorContract(CAMERA_INPUT_NAME, shape, f"rows, columns and bands of {source}"),
        TensorContract(CAMERA_OUTPUT_NAME, shape, result),
        f"Blocks are denoised independently. Overlap them by {OVERLAP_ROWS} rows, and drop "
        f"{OVERLAP_ROWS // 2} rows on each side of a seam.",
    )
