"""Scores as the paper's Tables 1 and 2, as CSV and as JSON."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from fidnet.evaluation.metrics import METRICS
from fidnet.evaluation.published import SCORES_BY_CASE, SCORES_BY_DATA_SET, compare_data
from fidnet.evaluation.scoring import REAL_CASE, Score, average_by_case
from fidnet_runtime.training_api import format_table

_STAGES = ("noisy", "denoised")
_HEADINGS = ("PSNR", "SSIM", "whole-band SSIM", "SAM")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def format_tables(scores: Sequence[Score]) -> str:
    means = average_by_case(scores)
    case = "mixture" if any(score.case == "mixture" for score in scores) else scores[0].case
    by_scene = [
        _format_rows(score.scene, score) for score in (*scores, *means) if score.case == case
    ]
    by_case = [_format_rows(score.case, score) for score in means]
    footnote = (
        "PSNR is in dB and SAM in radians. The paper's SSIM columns are the whole-band kind.\n"
    )
    if case == REAL_CASE:
        return f"{_format_table('scene', by_scene)}\n{footnote}"
    if case == "mixture":
        by_scene.append(
            [_format_published(name, "paper", row) for name, row in SCORES_BY_DATA_SET.items()]
        )
    for rows, score in zip(by_case, means, strict=True):
        if score.case in SCORES_BY_CASE:
            rows.append(_format_published(score.case, "paper, KAIST", SCORES_BY_CASE[score.case]))
    return (
        f"Table 1: {case} noise, by scene\n{_format_table('scene', by_scene)}\n"
        f"Table 2: mean over the scenes, by noise case\n{_format_table('case', by_case)}\n"
        f"{footnote}{compare_data([score.shape for score in scores if score.case == case])}\n"
    )


def _format_rows(name: str, score: Score) -> list[list[str]]:
    return [
        [name, stage, *map(_format_metric, values.items())]
        for stage in _STAGES
        if (values := getattr(score, stage))
    ]


def _format_published(name: str, source: str, values: tuple[float, float, float]) -> list[str]:
    psnr, whole_band_ssim, sam = values
    return [name, source, f"{psnr:.2f}", "-", f"{whole_band_ssim:.4f}", f"{sam:.4f}"]


def _format_table(heading: str, groups: Sequence[list[list[str]]]) -> str:
    return format_table((heading, "", *_HEADINGS), [row for rows in groups for row in rows])


def _format_metric(metric: tuple[str, float]) -> str:
    name, value = metric
    return f"{value:.2f}" if name == "psnr" else f"{value:.4f}"


def format_csv(scores: Sequence[Score]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(
        ["scene", "case", *(f"{stage}_{name}" for stage in _STAGES for name in METRICS)]
    )
    for score in (*scores, *average_by_case(scores)):
        # A spreadsheet would run a name that starts like a formula.
        scene = f"'{score.scene}" if score.scene.startswith(_FORMULA_STARTS) else score.scene
        writer.writerow(
            [scene, score.case, *map(score.noisy.get, METRICS), *score.denoised.values()]
        )
    return text.getvalue()


def format_json(scores: Sequence[Score], metadata: Mapping[str, object]) -> str:
    report = {
        **metadata,
        "scores": [asdict(score) for score in scores],
        "means": [asdict(score) for score in average_by_case(scores)],
    }
    return json.dumps(report, indent=2) + "\n"
