"""Each estimator of the default pipeline, on data whose right answer is known."""

import numpy as np
import pytest
from scipy import ndimage

from fidnet_runtime.core.statistics import compute_covariance, compute_noise_edge, extrapolate_tail
from fidnet_runtime.estimation.factors import fit_factors
from fidnet_runtime.estimation.fill import find_fill
from fidnet_runtime.estimation.normalization import find_dependent_bands
from fidnet_runtime.estimation.stuck_values import find_stuck_values
from fidnet_runtime.estimation.texture import bound_white_variance
from fidnet_runtime.pipeline import analysis as analysis_module
from fidnet_runtime.pipeline.section import Section
from tests.degradations import add_dead_detector_pixels
from tests.support import add_white_noise, compute_psnr, generate_landscape

SIGMA = 0.02
CLEAN = np.ascontiguousarray(generate_landscape(80, 88, 40).transpose(2, 0, 1))
SHAPE = CLEAN.shape[1:]


@pytest.fixture
def noisy():
    return add_white_noise(CLEAN, SIGMA)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def fit_warm_start(analyze):
    def fit_cube(cube, initial=None):
        starts = []
        analyze(cube, initial, starts.append)
        return starts[0]

    return fit_cube


@pytest.fixture
def analyze(default):
    def analyze_cube(cube, *arguments):
        engine = default.processor.graph_engine
        return default.processor.pipeline.analyze(
            engine, Section.load(cube.astype("f4"), engine), *arguments
        )

    return analyze_cube


def compute_error(analysis, band):
    """Return a repaired and destriped band less its truth, both without their means."""
    repaired = (
        analysis.rows.repaired.filled[:, band] * analysis.parameters.normalization.scale[band]
    )
    return repaired - repaired.mean() - (CLEAN[band] - CLEAN[band].mean())


def test_unit_noise_reaches_the_edge_and_no_further(rng):
    largest = np.linalg.eigvalsh(compute_covariance(rng.normal(size=(200, 2000))))[-1]
    assert largest == pytest.approx(compute_noise_edge(200, 2000), rel=0.03)


def test_a_tail_is_extrapolated_beyond_the_sample(rng):
    limit = extrapolate_tail(rng.exponential(size=50_000), 0.1, 4)
    assert limit == pytest.approx(np.log(1e6), 0.05)


def test_factor_analysis_finds_the_rank_and_each_bands_noise(rng):
    sigma = np.geomspace(0.1, 1, 60)
    spectra = rng.normal(size=(60, 5)) @ rng.normal(size=(5, 5000))
    model = fit_factors(compute_covariance(rng.normal(spectra, sigma[:, None])), 5000)
    np.testing.assert_allclose(model.sigma, sigma, rtol=0.25)
    assert np.median(model.sigma / sigma) == pytest.approx(1, abs=0.02)
    assert np.count_nonzero(model.variances > 2) == 5


def test_interpolated_bands_are_found_with_their_weights(noisy):
    noisy[9] = 0.25 * noisy[8] + 0.75 * noisy[10]
    spectra = noisy.reshape(len(noisy), -1)
    is_dependent, weights = find_dependent_bands(spectra, np.ones(len(noisy)))
    assert is_dependent.sum() == is_dependent[8:11].sum() == 1
    np.testing.assert_allclose(weights @ spectra[~is_dependent], spectra[is_dependent], atol=1e-4)


def test_zeros_are_fill_around_a_mosaic_but_not_among_sparse_counts(noisy, rng):
    noisy[:, :, 70:] = 0
    np.testing.assert_array_equal(find_fill(noisy), ~noisy.any(axis=0))
    assert not find_fill(rng.poisson(CLEAN / 10).astype(np.float32)).any()


def test_impulses_are_stuck_values_but_clipping_and_saturation_are_not(noisy, rng):
    spectra = noisy.reshape(len(noisy), -1)
    spectra[3] = spectra[3].clip(np.quantile(spectra[3], 0.2))
    spectra[9] = spectra[9].clip(None, np.quantile(spectra[9], 0.95))
    is_impulse = rng.random(spectra.shape[1]) < 0.4
    spectra[20, is_impulse] = rng.integers(0, 2, is_impulse.sum())
    is_member = find_stuck_values(spectra, np.full(40, 2 * SIGMA)).find_members(spectra)
    np.testing.assert_array_equal(is_member[20], is_impulse)
    assert is_member.sum() == is_impulse.sum()


def test_a_dead_column_is_found_by_its_lack_of_noise(analyze, noisy, rng):
    noisy[7, :, 20] = rng.normal(0.4, 1e-5, SHAPE[0])
    assert np.argwhere(analyze(noisy).parameters.columns.is_dead).tolist() == [[20, 7]]


def test_a_spike_loses_its_weight_and_a_bright_pixel_does_not(analyze, noisy):
    noisy[5, 10, 10] += 1
    noisy[:, 40, 40] += 1
    weight = analyze(noisy).rows.repaired.weight
    assert weight[10, 5, 10] == 0
    assert weight[40, :, 40].min() == 1


def test_column_offsets_are_measured_and_exclude_a_road(analyze, noisy):
    noisy[12, :, 30] += 3 * SIGMA
    noisy[:, :, 60] *= 1.3
    analysis = analyze(noisy)
    assert np.argwhere(analysis.parameters.columns.is_striped).tolist() == [[30, 12]]
    offset = (
        analysis.parameters.columns.offset[30, 12] * analysis.parameters.normalization.scale[12]
    )
    assert offset == pytest.approx(3 * SIGMA, rel=0.15)


def test_the_impulse_rate_is_estimated_and_clean_bands_keep_their_weight(analyze, noisy, rng):
    is_impulse = rng.random(SHAPE) < 0.25
    noisy[6][is_impulse] = 1.5
    analysis = analyze(noisy)
    assert analysis.parameters.outliers.inlier_fraction[6] == pytest.approx(0.75, abs=0.02)
    assert analysis.rows.repaired.weight[:, 6][is_impulse].max() < 0.1
    assert np.delete(analysis.parameters.outliers.inlier_fraction, 6).min() > 0.995


def test_a_faint_stripe_along_part_of_a_column_is_found(analyze, noisy):
    noisy[6, 10:50, 33] += 2.5 * SIGMA
    error = compute_error(analyze(noisy), 6)[:, 33]
    assert abs(error[10:50].mean() - error[50:].mean()) < SIGMA


def test_noise_that_bands_share_is_whitened(fit_warm_start, rng):
    noise = ndimage.gaussian_filter1d(rng.normal(0, SIGMA, CLEAN.shape), 1, axis=0)
    initial = fit_warm_start(CLEAN + noise)
    spectra = noise.reshape(len(noise), -1).T / initial.normalization.scale
    variances = np.linalg.eigvalsh(
        compute_covariance(initial.noise.parameters.whiten_spectra(spectra).T)
    )
    assert 0.7 < np.median(variances) < variances.max() < 1.4


@pytest.mark.parametrize("lags", [(1, 1), (2, 1), (3, 3)])
def test_the_correlation_length_of_resampled_noise(fit_warm_start, noisy, lags):
    noise = fit_warm_start(noisy.repeat(lags[0], 1).repeat(lags[1], 2)).noise
    assert noise.parameters.correlation_length == lags


@pytest.mark.parametrize("sigma", [0, 0.3, 3])
def test_the_white_noise_under_a_texture_is_not_overestimated(rng, sigma):
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(96)] * 2)).clip(0.01)
    texture = np.fft.ifft2(np.fft.fft2(rng.normal(size=(8, 96, 96))) * 0.1 / frequency**1.5).real
    bound = bound_white_variance(rng.normal(texture, sigma), np.ones((96, 96), bool), 2)
    assert 0.5 * sigma**2 <= np.median(bound) < 1.05 * sigma**2 + 0.005


def test_a_plume_under_the_noise_gets_a_component(analyze, rng):
    plume = np.zeros(CLEAN.shape)
    plume[::2, 20:52, 20:52] = 0.15 * SIGMA
    basis = analyze(rng.normal(CLEAN + plume, SIGMA)).subspace.parameters.basis
    assert np.linalg.norm(basis.T @ plume[:, 30, 30]) > 0.85 * np.linalg.norm(plume[:, 30, 30])


@pytest.mark.parametrize("degrees", [4, 22, 45, 85, -63])
def test_oblique_stripes_are_found_at_any_angle(analyze, noisy, rng, degrees):
    row, column = np.indices(SHAPE)
    angle = np.radians(degrees)
    line = np.rint(row * np.cos(angle) - column * np.sin(angle)).astype(int)
    stripes = rng.normal(0, 3 * SIGMA, 300)[line]
    noisy[30:] += stripes
    analysis = analyze(noisy)
    assert analysis.parameters.pattern.angles[35] == pytest.approx(degrees, abs=0.5)
    assert np.vdot(compute_error(analysis, 35), stripes) < 0.2 * np.sum(stripes**2)


def test_gain_errors_that_all_bands_share_are_found(analyze, noisy, rng):
    assert not analyze(noisy).parameters.columns.is_striped.any()
    assert analyze(noisy * rng.normal(1, 0.03, 88)).parameters.columns.is_striped.all()


@pytest.mark.parametrize(("sigma", "needs_full_fit"), [(SIGMA, False), (3 * SIGMA, True)])
def test_a_later_section_is_fitted_anew_only_if_its_noise_differs(
    fit_warm_start, noisy, monkeypatch, sigma, needs_full_fit
):
    initial, calls, estimate = fit_warm_start(noisy), [], analysis_module.estimate_noise
    monkeypatch.setattr(
        analysis_module,
        "estimate_noise",
        lambda *arguments: calls.append(1) or estimate(*arguments),
    )
    later = fit_warm_start(add_white_noise(CLEAN[:, ::-1], sigma, seed=5), initial)
    assert (bool(calls), later.outliers.analysis is not initial.outliers.analysis) == (
        needs_full_fit,
    ) * 2
    np.testing.assert_allclose(later.noise.parameters.sigma * later.normalization.scale, sigma, 0.1)


@pytest.mark.parametrize("seed", range(4))
def test_flickering_detector_pixels_are_filled(default, seed):
    clean = generate_landscape(80, 72, 110, seed)
    noisy, _ = add_dead_detector_pixels(clean, np.random.default_rng(seed))
    assert abs(default(noisy.astype("f4")) - clean).max() < 0.15


def test_defects_that_begin_in_a_later_section_are_repaired(default, rng):
    clean = generate_landscape(600, 48, 24)
    noisy = add_white_noise(clean, SIGMA)
    expected = compute_psnr(default(noisy)[350:], clean[350:])
    noisy[350:, 20, 3] = 0
    noisy[350:, :, 9][rng.random((250, 48)) < 0.2] = 1
    assert compute_psnr(default(noisy)[350:], clean[350:]) > expected - 1


def test_the_remaining_error_is_known_without_the_truth(default, noisy):
    result = default.run(noisy, layout="bhw")
    estimate = np.sqrt(np.mean(result.findings.error_left**2))
    assert estimate == pytest.approx(np.std(result.cube - CLEAN), rel=0.3)


def test_the_floor_keeps_the_covariance_invertible(default, noisy):
    variances = np.linalg.eigvalsh(compute_covariance(default(noisy, layout="bhw").reshape(40, -1)))
    assert (0.02 * SIGMA) ** 2 < variances[0] < (0.2 * SIGMA) ** 2


def test_a_later_section_finds_stuck_values_that_the_first_lacked(fit_warm_start, noisy, rng):
    later = add_white_noise(CLEAN, SIGMA, seed=5)
    later[6][rng.random(SHAPE) < 0.03] = np.median(later[6])
    stuck = fit_warm_start(later, fit_warm_start(noisy)).stuck
    assert np.flatnonzero(stuck.radius.any(axis=0)).tolist() == [6]


@pytest.mark.parametrize("cutoff", [0.25, 0.3, 0.37, 0.45])
@pytest.mark.parametrize("band_count", [17, 60])
def test_low_pass_noise_is_measured_under_each_bands_own_smooth_scene(
    default, rng, cutoff, band_count
):
    shape = (96, 112, band_count)
    fields = ndimage.gaussian_filter(rng.normal(size=shape), (8, 8, 0))
    clean = 1000 + 2000 * generate_landscape(*shape) + 150 * fields / fields.std()
    response = np.outer(*(1 / (1 + (np.fft.fftfreq(size) / cutoff) ** 8) for size in shape[:2]))
    spectrum = np.fft.fft2(rng.normal(0, 100, shape), axes=(0, 1)) * response[..., None]
    noise = np.fft.ifft2(spectrum, axes=(0, 1)).real
    result = default.run(clean + noise)
    assert np.median(result.findings.noise) == pytest.approx(noise.std(), rel=0.3)
    assert np.std(result.cube - clean) < 0.8 * noise.std()


def test_the_verdict_reports_a_single_replaced_sample(default, noisy):
    noisy[4, 40, 50] = 60
    result = default.run(noisy, layout="bhw")
    assert result.cube[4, 40, 50] < 1
    assert "Nothing needed repair" not in " ".join(result.verdict)
