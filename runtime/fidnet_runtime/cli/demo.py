"""fidnet demo"""

import time
from pathlib import Path

import click

from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.options import OVERWRITE
from fidnet_runtime.core.errors import InputError


@click.command(cls=Command)
@click.option("-o", "--output", type=PATH, default="fidnet-demo.png", show_default=True)
@click.option("--save-cube", type=PATH, help="Also save the noisy cube as this .npz file.")
@OVERWRITE
def demo(output: Path, save_cube: Path | None, overwrite: bool) -> None:
    """Denoise a real cube that comes with the package, and draw it before and after."""
    from fidnet_runtime.core.atomic import check_destination, write_atomically
    from fidnet_runtime.denoiser import Denoiser
    from fidnet_runtime.report.demo import CREDIT, DEMO_FILE, draw_comparison, load_demo_cube

    start = time.perf_counter()
    check_destination(output, overwrite=overwrite)
    if save_cube:
        if save_cube.suffix != ".npz" or save_cube == output:
            raise InputError("--save-cube needs a name of its own that ends in .npz")
        check_destination(save_cube, DEMO_FILE, overwrite=overwrite)
        with write_atomically(save_cube) as temporary_path:
            temporary_path.write_bytes(DEMO_FILE.read_bytes())
    noisy, denoiser = load_demo_cube(), Denoiser()
    picture = draw_comparison(noisy, denoiser(noisy))
    with write_atomically(output) as temporary_path:
        picture.save(temporary_path, "PNG", optimize=True)
    rows, columns, bands = noisy.shape
    click.echo(
        f"Wrote {output}: {rows} rows x {columns} columns x {bands} bands "
        f"on {denoiser.description} in {time.perf_counter() - start:.1f} s\n{CREDIT}"
    )
