"""What one cube costs a GPU in engine calls, synchronizations and downloads, on the tests' fake."""

import sys
from pathlib import Path

import click

from cubes import generate_noisy_cube, load_mirrored_cube
from fidnet_runtime import Denoiser
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table

sys.path.append(str(Path(__file__).parents[1]))
from tests.fake_gpu import install_fake_gpu

TARGET_DOWNLOADED_FRACTION = 0.25


@click.command(cls=Command)
@click.argument("shapes", nargs=-1)
@click.option("--like", type=PATH, help="Mirror this real cube to each shape.")
def main(shapes: tuple[str, ...], like: Path | None) -> None:
    """SHAPES are ROWSxCOLUMNSxBANDS. Downloads are in cubes of float32, without the result."""
    table = []
    with install_fake_gpu() as device, Denoiser(backend="tensorrt") as denoiser:
        for shape in shapes or ("100x100x200", "512x512x31", "1024x512x200"):
            sizes = tuple(map(int, shape.split("x")))
            cube = load_mirrored_cube(like, *sizes) if like else generate_noisy_cube(*sizes)
            denoiser.processor.prepare_engines(sizes[2], sizes[1], is_online=False)
            device.counts.clear()
            result_bytes, counts = denoiser(cube).nbytes, device.counts
            fraction = (counts["downloaded_bytes"] - result_bytes) / (4 * cube.size)
            names = ("enqueues", "kernels", "synchronizations", "downloads")
            table.append([shape, *(str(counts[name]) for name in names), f"{fraction:.2f}"])
    header = ("cube", "engine calls", "array operations", "synchronizations", "downloads")
    print(format_table((*header, f"cubes downloaded, target {TARGET_DOWNLOADED_FRACTION}"), table))


if __name__ == "__main__":
    main()
