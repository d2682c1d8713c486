"""Quality against time for the default model and the alternatives at hand, in one run."""

import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import spectral
from matplotlib.figure import Figure

from contenders import create_whole_cube_runner
from fidnet.evaluation import metrics
from fidnet_runtime import Denoiser
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.core.arrays import Array, to_bands_first
from measuring import describe_processor, measure_median_run, measure_wall_seconds
from subspace_baseline import denoise_subspace

TARGET_SPEED_UP = 2.0
_OURS, _OURS_IN_MEMORY, _MNF = "fidnet denoise", "Denoiser, in memory", "Spectral Python's MNF"
_MNF_COMPONENTS = (4, 8, 12, 16, 24, 32, 48, 64, 96)


def _run_mnf(cube: Array, components: int) -> Array:
    transform = spectral.mnf(spectral.calc_stats(cube), spectral.noise_from_diffs(cube))
    return np.asarray(transform.denoise(cube, num=components).real)


def _run_hyres(cube: Array) -> Array:
    import torch

    return np.asarray(importlib.import_module("hyde").HyRes()(torch.from_numpy(cube)))


@click.command(cls=Command)
@click.argument("noisy", type=PATH)
@click.argument("clean", type=PATH)
@click.option("--ckpt", "checkpoint", type=PATH, help="Also run this network of bands in PyTorch.")
@click.option("-o", "--output", type=PATH, help="Draw quality against time.")
def main(noisy: Path, clean: Path, checkpoint: Path | None, output: Path | None) -> None:
    """NOISY and CLEAN are .npy cubes in one unit. HyRes runs if hyde-images is installed.

    The first row is the whole command, from file to file. The others start and end in memory, and
    MNF gets the number of components that scores best.
    """
    peak = np.float32(np.load(clean).max())
    cube, truth = (np.load(path) / peak for path in (noisy, clean))

    def score(denoised: Array) -> float:
        return metrics.compute_psnr(to_bands_first(denoised, "hwb"), to_bands_first(truth, "hwb"))

    def time_method(denoise: Callable[[Array], Array]) -> tuple[float, float]:
        kept = []
        return measure_wall_seconds(lambda: kept.append(denoise(cube))), score(kept[0])

    with tempfile.TemporaryDirectory() as directory:
        written = Path(directory, "out.npy")
        seconds, _ = measure_median_run(3, "fidnet", "denoise", noisy, written, "--overwrite")
        results = {_OURS: (seconds, score(np.load(written) / peak))}
    denoiser = Denoiser()
    results[_OURS_IN_MEMORY] = time_method(denoiser)
    transform = spectral.mnf(spectral.calc_stats(cube), spectral.noise_from_diffs(cube))
    counts = [count for count in _MNF_COMPONENTS if count <= cube.shape[2]]
    best = max(counts, key=lambda count: score(transform.denoise(cube, num=count).real))
    results[_MNF] = time_method(lambda cube: _run_mnf(cube, best))
    results["Subspace-DCT"] = time_method(denoise_subspace)
    if importlib.util.find_spec("hyde"):
        results["HyRes"] = time_method(_run_hyres)
    if checkpoint:
        results["the paper's FIDNet in PyTorch"] = time_method(
            create_whole_cube_runner(checkpoint, "cpu")
        )

    print(f"Measured on {describe_processor()}; the input scores {score(cube):.2f} dB")
    rows = [
        (name, f"{time:.2f}", f"{time / seconds:.2f}", f"{psnr:.2f}")
        for name, (time, psnr) in results.items()
    ]
    print(format_table(("method", "seconds", f"over ours, target {TARGET_SPEED_UP}", "PSNR"), rows))
    if output:
        _plot_results(results, " x ".join(map(str, cube.shape)), output)


def _plot_results(results: dict[str, tuple[float, float]], shape: str, path: Path) -> None:
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, point in results.items():
        axes.plot(
            *point,
            "o",
            markersize=9,
            color="#1767b3" if name in (_OURS, _OURS_IN_MEMORY) else "grey",
        )
        axes.annotate(name, point, (-6, 9), textcoords="offset points")
    times = [time for time, _ in results.values()]
    axes.set(xlabel=f"seconds for {shape}", ylabel="PSNR (dB)", xlim=(0, 1.25 * max(times)))
    axes.margins(y=0.25)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
