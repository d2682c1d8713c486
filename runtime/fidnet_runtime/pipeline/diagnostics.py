"""Turns a section's parameters and sums into `Findings`."""

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.findings import Findings
from fidnet_runtime.inference.parameters import NormalizationParameters
from fidnet_runtime.inference.stages import Lines, RepairedRows
from fidnet_runtime.pipeline.analysis import Analysis
from fidnet_runtime.pipeline.section import Section


def describe_unchanged(section: Section) -> Findings:
    """Return the findings of a section that was too small or too flat to denoise."""
    findings = Findings.create_empty((section.values.shape[1], *section.shape))
    findings.signal_samples[section.varying_bands] = 1
    findings.has_fill = section.fill is not None
    return findings


def describe_repairs(
    section: Section,
    normalization: NormalizationParameters,
    lines: Lines,
    repaired: RepairedRows,
    stuck_count: Array,
    sigma: Array,
) -> Findings:
    """Return the findings on defects, and on noise of the normalized `sigma`."""
    findings = Findings.create_empty((len(normalization.scale), *section.shape))
    active, dependent, scale = normalization.active, normalization.dependent, normalization.scale
    for mask, defects in zip((findings.columns, findings.rows), lines, strict=True):
        mask[active] = (defects.is_striped | defects.is_dead).T
    findings.dead[active] = (lines[0].is_dead & ~lines[0].is_partial).T
    findings.has_fill, sample_counts = section.fill is not None, repaired.valid_count + stuck_count
    findings.samples[active] = sample_counts
    findings.samples[dependent] = sample_counts.max()
    findings.signal_samples += findings.samples
    findings.replaced[active] = np.rint(sample_counts - repaired.weight_sum).clip(0)
    findings.noise[active] = sigma * scale[active]
    findings.noise[dependent] = (
        np.sqrt(normalization.dependent_weights**2 @ sigma**2) * scale[dependent]
    )
    return findings


def describe_analysis(analysis: Analysis) -> Findings:
    normalization, sigma = analysis.initial.normalization, analysis.initial.noise.parameters.sigma
    findings = describe_repairs(
        analysis.section,
        normalization,
        analysis.lines,
        analysis.repaired,
        analysis.stuck_count,
        sigma,
    )
    active = normalization.active
    findings.oblique = {int(active[band]): angle for band, angle in analysis.oblique_angles.items()}
    findings.signal_samples[active] *= analysis.subspace.has_signal
    findings.contrast[active] = (
        np.sqrt(analysis.moments.covariance.diagonal().clip(0)) * normalization.scale[active]
    )
    return findings


def mark_unchanged_bands(findings: Findings, is_noiseless: Array, is_rejected: Array) -> None:
    """Record that these bands were left as they are, whatever had been found in them."""
    findings.noiseless += findings.samples * is_noiseless
    findings.rejected += findings.samples * (is_rejected & ~is_noiseless)
    is_unchanged = is_noiseless | is_rejected
    for mask in (findings.columns, findings.rows, findings.dead):
        mask[is_unchanged] = False
    findings.replaced[is_unchanged] = findings.restored[is_unchanged] = 0
    findings.structure[is_unchanged] = 0
    findings.error_left = np.where(is_rejected, findings.noise, findings.error_left) * ~is_noiseless
