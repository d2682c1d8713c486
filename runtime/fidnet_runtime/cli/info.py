"""fidnet info"""

import json
from pathlib import Path
from typing import Any

import click

from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.options import JSON, reading_options
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.jobs.survey import Survey, survey_file
from fidnet_runtime.summary import describe_stripes, format_pixels, format_ranges


@click.command(cls=Command)
@click.argument("file", type=PATH)
@reading_options
@JSON
def info(file: Path, as_json: bool, **options: Any) -> None:
    """Print a cube's shape and wavelengths, each band's noise, and its bad or striped bands."""
    survey = survey_file(file, **options)
    if as_json:
        click.echo(json.dumps(survey.as_json()))
        return
    (rows, columns, bands), findings = survey.shape, survey.findings
    metadata = {
        "Cube": f"{rows} rows x {columns} columns x {bands} bands of {survey.dtype}",
        "Format": survey.format + (f", in {survey.variable!r}" if survey.variable else ""),
        "No-data value": survey.metadata.nodata,
        "Rows examined": survey.rows_examined,
        "Flagged bad": format_ranges(survey.flagged_bands),
        "Without signal": format_ranges(findings.bands_without_signal),
        "Stripes": "; ".join(describe_stripes(findings)),
        "Dead pixels": format_pixels(findings.dead_pixels) if findings.dead.any() else None,
    }
    for name, value in metadata.items():
        click.echo(f"{name + ':':16}{'none' if value in (None, '') else value}")
    click.echo("\n" + _format_band_table(survey), nl=False)


def _format_band_table(survey: Survey) -> str:
    findings, wavelengths = survey.findings, survey.metadata.wavelengths
    labels = {
        "flagged bad": survey.flagged_bands,
        "no signal": findings.bands_without_signal,
        "striped": findings.striped_bands,
    }
    units = "".join(filter(str.isprintable, survey.metadata.wavelength_units or ""))
    return format_table(
        ["Band", f"Wavelength ({units})" if units else "Wavelength", "Noise", "Faulty samples", ""],
        [
            [
                band,
                "-" if wavelengths is None else f"{wavelengths[band]:g}",
                f"{findings.noise[band]:.4g}",
                f"{findings.replaced[band] / max(findings.samples[band], 1):.2%}",
                ", ".join(
                    label for label, bands_with_label in labels.items() if band in bands_with_label
                ),
            ]
            for band in range(survey.shape[2])
        ],
    )
