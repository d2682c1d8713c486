"""Turns a section's parameters and sums into `Findings`."""

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.findings import Findings
from fidnet_runtime.inference.parameters import EncoderParameters, PipelineParameters
from fidnet_runtime.inference.reconstruction import Reconstruction
from fidnet_runtime.pipeline.section import Section


def describe_unchanged(section: Section) -> Findings:
    """Return the findings of a section that was too small or too flat to denoise."""
    findings = Findings.create_empty((section.values.shape[1], *section.shape))
    findings.signal_samples[section.varying_bands] = 1
    findings.has_fill = section.fill is not None
    return findings


def describe_fit(section: Section, parameters: EncoderParameters, weight_sum: Array) -> Findings:
    """Return the findings that need no network."""
    normalization, sigma = parameters.normalization, parameters.noise.sigma
    findings = Findings.create_empty((len(normalization.scale), *section.shape))
    active, expansion = normalization.active, normalization.build_expansion()
    lines = parameters.get_lines(section.shape[0])
    for mask, defects in zip((findings.columns, findings.rows), lines, strict=True):
        mask[active] = (defects.find_corrected_lines(sigma) | defects.is_dead).T
    findings.dead[active] = (lines[0].is_dead & ~lines[0].is_partial).T
    if parameters.pattern:
        findings.oblique = {
            int(active[band]): angle for band, angle in parameters.pattern.angles.items()
        }
    findings.has_fill = section.fill is not None
    findings.samples += section.valid_count * expansion.any(axis=0)
    findings.signal_samples += findings.samples
    findings.signal_samples[active] *= parameters.subspace.has_signal
    findings.replaced[active] = np.rint(findings.samples[active] - weight_sum).clip(0)
    findings.noise = np.sqrt(sigma**2 @ expansion**2) * normalization.scale
    findings.contrast = parameters.subspace.contrast @ abs(expansion) * normalization.scale
    return findings


def describe_result(
    section: Section, parameters: PipelineParameters, result: Reconstruction, rows: slice
) -> Findings:
    """Return all findings of these `rows` of a section. Its counts are those of their flags."""
    findings = describe_fit(section, parameters, result.rows.repaired.weight_sum)
    normalization, fraction = (
        parameters.normalization,
        len(range(section.shape[0])[rows]) / section.shape[0],
    )
    sources = normalization.find_main_sources()
    if parameters.rows is None:  # the noise of further rows follows their light
        pixel_count = max(1, result.components["gram_matrix"][-1, -1])
        findings.noise *= np.sqrt(result.components["level_energy"][0] / pixel_count)
    findings.rows = findings.rows[:, rows]
    findings.samples, findings.signal_samples = (
        np.rint(count * fraction) for count in (findings.samples, findings.signal_samples)
    )
    findings.replaced, findings.restored = (
        to_host(count)[: section.shape[0]][rows].sum(axis=0, dtype=float)[sources]
        for count in (result.replaced_count, result.restored_count)
    )
    findings.error_left = findings.noise * np.sqrt(parameters.decoder.error_fraction[sources])
    is_noiseless, is_rejected = ~parameters.find_noisy_bands(), parameters.is_rejected
    findings.noiseless += findings.samples * is_noiseless
    findings.rejected += findings.samples * (is_rejected & ~is_noiseless)
    is_unchanged = is_noiseless | is_rejected
    for array in (
        findings.columns,
        findings.rows,
        findings.dead,
        findings.replaced,
        findings.restored,
    ):
        array[is_unchanged] = 0
    findings.oblique = {
        band: angle for band, angle in findings.oblique.items() if not is_unchanged[band]
    }
    findings.error_left = np.where(is_rejected, findings.noise, findings.error_left) * ~is_noiseless
    return findings
