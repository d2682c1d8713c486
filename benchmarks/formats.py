"""The whole command on each format and interleave, against .npy; and its memory on huge files."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
import h5py
import numpy as np
import rasterio
import tifffile
import xarray
import zarr
from scipy.io import savemat

from cubes import generate_noisy_cube, write_envi
from fidnet_runtime import Denoiser
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from measuring import (
    describe_processor,
    format_target,
    measure_median_run,
    measure_wall_seconds,
    run_command,
)

TARGET_RATIO, TARGET_MEGABYTES = 1.5, 1500
SIZES = {"small": ((100, 100, 200), 3), "large": ((600, 512, 200), 1)}
_COLUMNS, _BANDS = 640, 224


def _save_formats(directory: Path, shape: tuple[int, int, int]) -> Iterator[tuple[str, Path]]:
    """Uncompressed, each by its usual library."""
    cube = generate_noisy_cube(*shape)
    for name, order in ((".npy", "C"), (".npy, Fortran order", "F")):
        np.save(directory / "in.npy", cube.copy("F" if order == "F" else "C"))
        yield name, directory / "in.npy"
    np.savez(directory / "in.npz", cube=cube)
    yield ".npz", directory / "in.npz"
    for interleave in ("bsq", "bil", "bip"):
        write_envi(directory / "in.img", shape, interleave, "uint16")
        yield f"ENVI {interleave}", directory / "in.img"
    for interleave in ("band", "pixel"):
        options = {"transform": rasterio.Affine.scale(30, -30), "interleave": interleave}
        with rasterio.open(
            directory / "in.tif", "w", "GTiff", *shape[1::-1], shape[2], dtype="uint16", **options
        ) as file:
            file.write(cube.transpose(2, 0, 1))
        yield f"GeoTIFF by {interleave}", directory / "in.tif"
    for name, suffix, values, chunks in (
        ("HDF5", "h5", cube, None),
        ("HDF5 or netCDF-4 in chunks", "nc", cube, True),
        ("MAT 7.3", "mat", cube.T, True),
    ):
        with h5py.File(directory / f"in.{suffix}", "w") as file:
            file.create_dataset("cube", data=values, chunks=chunks)
        yield name, directory / f"in.{suffix}"
    savemat(directory / "in.mat", {"cube": cube})
    yield "MAT 5", directory / "in.mat"
    savemat(directory / "in.mat", {"scan": {"cube": cube}})
    yield "MAT 5, in a struct", directory / "in.mat"
    tifffile.imwrite(directory / "in.tif", cube.transpose(2, 0, 1), photometric="minisblack")
    yield "TIFF with a page for each band", directory / "in.tif"
    for version in (2, 3):
        options = {"zarr_format": version, "compressors": None, "overwrite": True}
        zarr.create_array(directory / "in.zarr", data=cube, **options)
        yield f"Zarr {version}", directory / "in.zarr"
    with h5py.File(directory / "in.he5", "w") as file:
        for name, part in zip(("VNIR", "SWIR"), np.array_split(cube, 2, axis=2), strict=True):
            file[f"HDFEOS/SWATHS/PRS_L1_HCO/Data Fields/{name}_Cube"] = part.swapaxes(1, 2)
    yield "PRISMA", directory / "in.he5"


def _compare_arrays() -> None:
    denoiser = Denoiser()
    for shape, _ in SIZES.values():
        cube = generate_noisy_cube(*shape)
        array = xarray.DataArray(cube, dims=("y", "x", "band"))
        plain, labelled, lazy = (
            min(measure_wall_seconds(work) for _ in range(2))
            for work in (
                partial(denoiser, cube),
                partial(denoiser, array),
                partial(np.asarray, denoiser(array.chunk(y=100, x=100))),
            )
        )
        claim = f"{shape}: NumPy {plain:.2f} s, xarray {labelled:.2f} s, Dask {lazy:.2f} s"
        print(format_target(claim, max(labelled, lazy) <= TARGET_RATIO * plain))


def _compare_formats(directory: Path) -> None:
    table: dict[str, list[str]] = {}
    worst = 0.0
    for shape, repeats in SIZES.values():
        times = []
        for name, path in _save_formats(directory, shape):
            seconds, megabytes = measure_median_run(
                repeats, "fidnet", "denoise", path, path.with_stem("out"), "--overwrite"
            )
            times.append(seconds)
            table.setdefault(name, []).extend(
                [f"{seconds:.2f}", f"{seconds / times[0]:.2f}", f"{megabytes:.0f}"]
            )
        worst = max(worst, max(times) / times[0])
    header = [
        "format",
        *(label for size in SIZES for label in (f"{size}: seconds", "ratio", "peak MB")),
    ]
    print(format_table(header, [[name, *cells] for name, cells in table.items()]))
    print(
        format_target(
            f"at most {worst:.2f} times .npy, target {TARGET_RATIO}", worst <= TARGET_RATIO
        )
    )


@click.command(cls=Command)
@click.option("--gigabytes", type=float, help="Denoise one ENVI file of this size instead.")
@click.option("--interleave", type=click.Choice(["bsq", "bil", "bip"]), default="bsq")
@click.option("--dtype", type=click.Choice(["uint16", "float32", "float64"]), default="uint16")
@click.option(
    "--temporary-directory", type=PATH, help="A directory with free space for input and output."
)
def main(
    gigabytes: float | None, interleave: str, dtype: str, temporary_directory: Path | None
) -> None:
    print(f"Measured on {describe_processor()}")
    with tempfile.TemporaryDirectory(dir=temporary_directory) as name:
        if gigabytes is None:
            _compare_formats(Path(name))
            _compare_arrays()
            return
        rows = round(gigabytes * 1e9 / (_COLUMNS * _BANDS * np.dtype(dtype).itemsize))
        write_envi(Path(name, "in.img"), (rows, _COLUMNS, _BANDS), interleave, dtype)
        seconds, megabytes = run_command(
            "fidnet", "denoise", Path(name, "in.img"), Path(name, "out.img")
        )
    print(
        f"{rows} x {_COLUMNS} x {_BANDS} of {dtype}, {interleave}: "
        f"{seconds:.1f} s, {rows / seconds:.0f} rows a second"
    )
    print(
        format_target(
            f"{megabytes:.0f} MB, target {TARGET_MEGABYTES}", megabytes < TARGET_MEGABYTES
        )
    )


if __name__ == "__main__":
    main()
