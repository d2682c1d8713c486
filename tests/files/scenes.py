"""One small noisy scene, and a check that a file holds it denoised."""

import netCDF4
import numpy as np

from fidnet_runtime import read_cube
from tests.support import add_white_noise, compute_psnr, generate_landscape

CLEAN = generate_landscape(32, 40, 24)
NOISY = add_white_noise(CLEAN, 0.02)
BANDS_FIRST = NOISY.transpose(2, 0, 1)
WAVELENGTHS = np.linspace(420, 980, 24)


def read_denoised_cube(path, unit=1, **options):
    """The file's cube, once its physical values have been found to be denoised."""
    cube = read_cube(path, **options)
    scales, offsets = cube.metadata.scales, cube.metadata.offsets
    values = cube.values * (1 / unit if scales is None else scales)
    values = values + (0 if offsets is None else offsets)
    assert compute_psnr((values - CLEAN).compressed(), 0) > compute_psnr(NOISY, CLEAN) + 7
    return cube


def save_netcdf(path, values, dimensions=("wavelength", "y", "x"), options=None, **attributes):
    file = netCDF4.Dataset(path, "w")
    for name, size in zip(dimensions, values.shape, strict=True):
        file.createDimension(name, size)
    cube = file.createVariable("cube", values.dtype, dimensions, **options or {})
    cube.set_auto_maskandscale(False)
    cube[:] = values
    cube.setncatts(attributes)
    return file
