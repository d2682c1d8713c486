"""Noisy scenes after the spectral stage, which is what a network of components learns from."""

import h5py
import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

from fidnet.data.cases import NoiseCase
from fidnet.data.materials import Materials
from fidnet.data.noise import add_noise
from fidnet.data.pack import read_noisy_window, read_window
from fidnet.data.patches import PatchSet
from fidnet.data.synthetic import generate_synthetic_scene, log_uniform
from fidnet.pipeline.engine import TorchGraphs
from fidnet.pipeline.spatial import TileFilters, estimate_level
from fidnet.seeding import create_generator
from fidnet_runtime.training_api import (
    MIN_COMPONENT_COUNT,
    Analysis,
    Array,
    Float32Array,
    Section,
    analyze_section,
    choose_level_sigma,
    gather_images,
)

KEPT_COMPONENTS = 16
# The images, their errors, whether the scene had noise of its own, and the noise level.
EXPOSURE_PLANES = (KEPT_COMPONENTS, KEPT_COMPONENTS, 1, 1)
_BAND_COUNTS = (16, 96)
_FEW_BANDS_FRACTION = 0.06
_BRIGHTNESSES = (0.4, 3.0)
_MIN_OWN_FRACTION = 0.02  # of the noise's variance


def create_exposure(
    patches: PatchSet,
    materials: Materials | None,
    case: NoiseCase,
    rng: RandomState,
    is_clean: bool,
) -> Tensor:
    """Return (planes, side, side) of a scene made from `materials` or, if None, of a patch.

    The planes of missing components are zeros.
    """
    has_few_bands, side = rng.uniform() < _FEW_BANDS_FRACTION, patches.shape[1]
    bands = rng.randint(1, 8) if has_few_bands else round(log_uniform(rng, *_BAND_COUNTS))
    noisy = None
    if materials:
        clean = generate_synthetic_scene(materials, bands, side, rng)
    else:
        clean, noisy = _read_real_scene(patches, bands, rng)
    is_pair = noisy is not None
    if noisy is None:
        clean = clean * np.float32(log_uniform(rng, *_BRIGHTNESSES))
        generator = create_generator("exposure", rng.randint(2**31))
        noisy = add_noise(
            torch.from_numpy(clean), "sensor" if has_few_bands else case, generator
        ).numpy()
    planes = np.zeros((sum(EXPOSURE_PLANES), *clean.shape[1:]), np.float32)
    planes[-1] = 1
    if analysis := _analyze_cube(noisy):
        noise, subspace = analysis.parameters.noise, analysis.subspace.parameters
        channels = gather_images(
            analysis.rows.encoded.swapaxes(1, 2), analysis.rows.source.shape, np.s_[:]
        )
        images = channels[: min(len(subspace.sigma), KEPT_COMPONENTS)]
        planes[: len(images)] = images
        normalization = analysis.parameters.normalization
        normalized = (clean.transpose(1, 2, 0) - normalization.center) / normalization.scale
        components = _project_spectra(
            normalized[..., normalization.active] - subspace.mean, analysis
        )
        planes[KEPT_COMPONENTS:][: len(images)] = images - components.transpose(2, 0, 1)
        energy, expected = torch.from_numpy(channels[-2:])
        filters = TileFilters.create(energy, choose_level_sigma(noise, subspace))
        planes[-1] = estimate_level(energy, expected, filters).numpy()
        if is_pair:
            planes[-2] = 1  # so that its noise is never replaced by Gaussian noise
            # Under correlated noise, the network is given interleaved lattices.
            row_step, column_step = noise.correlation_length
            planes = planes[:, ::row_step, ::column_step]
        elif not (materials or is_clean):
            _recorrupt_planes(planes, _estimate_own_variances(clean, analysis, planes[-1]), rng)
    padding = [(0, side - size) for size in planes.shape[1:]]
    return torch.from_numpy(np.pad(planes, [(0, 0), *padding], "reflect"))


def measure_error_sigma(planes: Tensor) -> float:
    """Return the largest standard deviation of a component's error, in sigmas of the noise."""
    _, errors, _, level = planes.split(list(EXPOSURE_PLANES))
    return float((errors / level).std(dim=(1, 2)).max())


def _analyze_cube(cube: Float32Array) -> Analysis | None:
    engine = TorchGraphs()
    return analyze_section(engine, Section.load(cube, engine), MIN_COMPONENT_COUNT)


def _project_spectra(spectra: Array, analysis: Analysis) -> Array:
    """Return the kept components of centered, normalized (..., active bands) `spectra`."""
    subspace = analysis.subspace.parameters
    whitened = analysis.parameters.noise.whiten_spectra(spectra)
    return np.asarray(whitened @ (subspace.basis / subspace.sigma)[:, :KEPT_COMPONENTS])


def _estimate_own_variances(scene: Float32Array, analysis: Analysis, level: Array) -> Array:
    """Return the fraction of each component's noise variance that is the clean scene's own."""
    if (own := _analyze_cube(scene)) is None:
        return np.zeros(1)
    active, normalization = own.parameters.normalization.active, analysis.parameters.normalization
    noise_spectra = np.zeros((len(active), len(scene)))
    noise_spectra[:, active] = own.parameters.noise.color_spectra(np.eye(len(active)))
    noise_spectra *= own.parameters.normalization.scale / normalization.scale
    components = _project_spectra(noise_spectra[:, normalization.active], analysis)
    return np.asarray((np.square(components).sum(axis=0) / np.mean(level**2)).clip(0, 1))


def _recorrupt_planes(planes: Float32Array, fractions: Array, rng: RandomState) -> None:
    """Make the targets' noise independent of the inputs', so that the loss does not favour it.

    This is Recorrupted-to-Recorrupted (Pang and others, 2021): what is added to the input is also
    taken from the target, in the ratio of the scene's noise to the added noise. If less was added
    than the scene had, more is added first, or the targets would be too noisy to learn from.
    """
    if fractions.max() < _MIN_OWN_FRACTION:
        return
    own = fractions[:, None, None]
    images, errors = planes[: len(own)], planes[KEPT_COMPONENTS:][: len(own)]
    extra = (2 * own - 1).clip(0)
    added_noise = rng.normal(size=images.shape) * planes[-1] * np.sqrt(extra)
    images[...] = (images + added_noise) / np.sqrt(1 + extra)
    errors[...] = (errors + added_noise) * (1 + own / (1 - own + extra)) / np.sqrt(1 + extra)
    planes[-2] = 1


def _read_real_scene(
    patches: PatchSet, bands: int, rng: RandomState
) -> tuple[Float32Array, Float32Array | None]:
    """Return some bands of a clean patch, or all bands of a pair.

    Every scene is as likely as any other, or the largest would dominate.
    """
    scenes = patches.scenes
    scene = scenes[rng.randint(len(scenes))]
    candidates = [patch for patch in patches.patches if patch.scene == scene]
    patch = candidates[rng.randint(len(candidates))]
    with h5py.File(patches.pack) as file:
        cube = read_window(file, patch.key, patch.window)
        if patches.has_pairs:
            return cube, read_noisy_window(file, patch.key, patch.window)
    return cube[np.sort(rng.permutation(len(cube))[:bands])], None
