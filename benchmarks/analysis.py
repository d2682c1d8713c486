"""Whether denoising helps an analysis: simple filters, MNF and ours on real, labelled cubes."""

from collections.abc import Callable, Iterator
from pathlib import Path

import click
import h5py
import numpy as np
import spectral
from scipy import ndimage, signal
from scipy.io import loadmat
from scipy.optimize import nnls
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from detectors import compute_auc, compute_detection_rate
from fidnet_runtime import Denoiser, read_cube
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.core.arrays import Array
from measuring import format_target
from subspace_baseline import denoise_subspace

METHODS = ("raw", "3 x 3 mean", "Savitzky-Golay", "MNF", "Subspace-DCT", "ours", "ours + mean")
FALSE_ALARM_RATE = 1e-3
SAVITZKY_GOLAY_BAND_COUNT, SAVITZKY_GOLAY_ORDER = 9, 2
TARGET_LOSS = 0.01  # of a detector's AUC
_LABELS_PER_CLASS, _DRAWS, _MNF_COMPONENTS = 10, 10, 20
_UNMIXED_PIXELS, _SUM_WEIGHT = 500, 100.0
_DETECTORS: dict[str, Callable[[Array, Array], Array]] = {
    "matched filter": spectral.matched_filter,
    "ACE": spectral.ace,
    "RX": lambda cube, _: spectral.rx(cube),
}


def _iterate_splits(labels: Array) -> Iterator[tuple[Array, Array]]:
    """Flat indices of a few pixels of each class, and of all other labelled ones."""
    rng, flat = np.random.default_rng(0), labels.ravel()
    classes = [np.flatnonzero(flat == label) for label in np.unique(flat[flat > 0])]
    for _ in range(_DRAWS):
        training = np.concatenate(
            [rng.permutation(pixels)[:_LABELS_PER_CLASS] for pixels in classes]
        )
        yield training, rng.permutation(np.setdiff1d(np.flatnonzero(flat), training))


def score_classification(cube: Array, labels: Array) -> float:
    """Return the overall accuracy in percent of a support vector machine on standardised bands."""
    spectra, flat = cube.reshape(labels.size, -1), labels.ravel()
    machine = make_pipeline(StandardScaler(), SVC(C=100))
    scores = [
        machine.fit(spectra[training], flat[training]).score(spectra[testing], flat[testing])
        for training, testing in _iterate_splits(labels)
    ]
    return 100 * float(np.mean(scores))


def score_unmixing(cube: Array, labels: Array) -> float:
    """Return the mean abundance, in percent, of a labelled pixel's own class.

    The endmembers are the means of the known pixels. Abundances are positive and add up to 1.
    """
    spectra, flat = cube.reshape(labels.size, -1) / cube.mean(), labels.ravel()
    spectra, fractions = np.c_[spectra, np.full(len(spectra), _SUM_WEIGHT)], []
    for training, testing in _iterate_splits(labels):
        classes = np.unique(flat[training])
        members = np.array(
            [spectra[training[flat[training] == label]].mean(axis=0) for label in classes]
        )
        for pixel in testing[:_UNMIXED_PIXELS]:
            fractions.append(nnls(members.T, spectra[pixel])[0][classes == flat[pixel]])
    return 100 * float(np.mean(fractions))


def _load_labels(path: Path, shape: tuple[int, ...]) -> Array:
    """Return the one array in a MAT file that has the cube's rows and columns."""
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            arrays = [np.asarray(array).T for array in file.values()]
    else:
        arrays = list(loadmat(path).values())
    return next(np.asarray(array, int) for array in arrays if np.shape(array) == shape[:2])


def _create_versions(path: Path, denoiser: Denoiser, is_for_detection: bool = False) -> list[Array]:
    """Detectors get MNF's components, since the bands made from them have a singular covariance."""
    original = np.ma.getdata(read_cube(path).values)
    raw = original.astype(float)
    transform = spectral.mnf(spectral.calc_stats(raw), spectral.noise_from_diffs(raw))
    reduced = (transform.reduce if is_for_detection else transform.denoise)(
        raw, num=_MNF_COMPONENTS
    )
    denoised = denoiser(original).astype(float)
    raw_mean, denoised_mean = (ndimage.uniform_filter(cube, (3, 3, 1)) for cube in (raw, denoised))
    smoothed = signal.savgol_filter(raw, SAVITZKY_GOLAY_BAND_COUNT, SAVITZKY_GOLAY_ORDER)
    if is_for_detection:  # its covariance is nearly singular too
        smoothed = (
            spectral.principal_components(smoothed)
            .reduce(num=raw.shape[2] // 2)
            .transform(smoothed)
        )
    subspace = denoise_subspace(raw).astype(float)
    if is_for_detection:  # so is this one's
        subspace = (
            spectral.principal_components(subspace).reduce(fraction=1 - 1e-9).transform(subspace)
        )
    return [raw, raw_mean, smoothed.real, reduced.real, subspace.real, denoised, denoised_mean]


def _score_detection(cube: Array, truth: Array, name: str) -> tuple[float, float]:
    """Return the AUC and the detection rate. The target is the labelled pixels' mean spectrum."""
    scores = np.real(_DETECTORS[name](cube, cube[truth > 0].mean(axis=0)))
    return compute_auc(scores, truth), compute_detection_rate(scores, truth, FALSE_ALARM_RATE)


@click.command(cls=Command)
@click.argument("targets", nargs=-1, type=PATH)
@click.option("--classes", type=(PATH, PATH), multiple=True, help="A cube, and a .mat of labels.")
@click.option("--model", type=PATH)
def main(
    targets: tuple[Path, ...], classes: tuple[tuple[Path, Path], ...], model: Path | None
) -> None:
    """Each of TARGETS is a .mat file with a cube, and a map that is not 0 at its targets."""
    denoiser, rows = Denoiser(model), []
    spectral.settings.show_progress = False
    for path, labelled in classes:
        cubes = _create_versions(path, denoiser)
        labels = _load_labels(labelled, cubes[0].shape)
        for name, task in (("classification", score_classification), ("unmixing", score_unmixing)):
            rows.append([f"{name}, {path.stem}", *(f"{task(cube, labels):.1f}" for cube in cubes)])
    areas: dict[str, list[list[tuple[float, float]]]] = {name: [] for name in _DETECTORS}
    for path in targets:
        cubes = _create_versions(path, denoiser, is_for_detection=True)
        truth = _load_labels(path, cubes[0].shape)
        for name, results in areas.items():
            results.append([_score_detection(cube, truth, name) for cube in cubes])
    losses = []
    for name, results in areas.items() if targets else ():
        mean_areas, mean_rates = np.mean(results, 0).T
        rows.append([f"{name}, AUC", *(f"{area:.4f}" for area in mean_areas)])
        rows.append([f"{name}, % detected", *(f"{100 * rate:.1f}" for rate in mean_rates)])
        losses += [
            (scores[0][0] - scores[METHODS.index("ours")][0], f"{name} on {path.stem}")
            for scores, path in zip(results, targets, strict=True)
        ]
    print(format_table(("task", *METHODS), rows))
    losses.sort(reverse=True)
    for loss, case in losses[: max(1, sum(loss > TARGET_LOSS for loss, _ in losses))]:
        print(
            format_target(
                f"{case} loses {loss:.3f} of AUC, target {TARGET_LOSS}", loss <= TARGET_LOSS
            )
        )


if __name__ == "__main__":
    main()
