"""Opens GDAL datasets with GDAL's network access turned off.

GDAL opens a dataset's external overviews and mask with any driver, at any path that the file names.
It does so only for `files`, `mask_flag_enums`, `read_masks`, `overviews` and masked or resampled
reads, so the readers use none of those. GDAL's netCDF driver ignores the settings below.
"""

import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import rasterio

_CONFIGURATION = {
    "GDAL_CACHEMAX": 64_000_000,  # bytes; the default is a twentieth of the machine's memory
    "GDAL_TIFF_INTERNAL_MASK": True,
    # The network file systems (/vsicurl/, /vsis3/ and so on) report every other name as missing.
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    # libcurl rejects this scheme before it connects, which disables the drivers' own requests.
    "GDAL_HTTP_PROXY": "disabled://localhost",
    "GDAL_HTTPS_PROXY": "disabled://localhost",
}


def open_dataset(
    exit_stack: ExitStack,
    path: Path,
    driver: str,
    mode: str = "r",
    prefix: str = "",
    **options: Any,
) -> Any:
    """Open `path` with `driver` alone, until `exit_stack` closes. `prefix` selects a subdataset."""
    exit_stack.enter_context(rasterio.Env(**_CONFIGURATION))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        name = f"{prefix}{path.absolute()}" if prefix else path.absolute()
        return exit_stack.enter_context(rasterio.open(name, mode, driver=driver, **options))
