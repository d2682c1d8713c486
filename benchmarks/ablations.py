"""The paper's Tables 5 to 7: train each row, then score it on mixture noise."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import click

from fidnet import NetworkConfig
from fidnet.data.scenes import ReadOptions, read_scenes
from fidnet.evaluation.scoring import average_by_case, open_denoiser, score_scenes
from fidnet.training.run import choose_settings, pack_data, train
from fidnet.training.run_directory import RunDirectory
from fidnet.training.settings import Settings, read_config
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from paper import TABLE_5, TABLE_6, TABLE_7


@click.command(cls=Command)
@click.option("--data", type=PATH, required=True, help="A directory of clean cubes to train on.")
@click.option("--test", type=PATH, required=True, help="Clean cubes to score, not in --data.")
@click.option("--out", type=PATH, required=True, help="Holds every run; rerun to go on.")
@click.option("--budget", type=click.IntRange(1), help="Steps for each row [default: the recipe].")
@click.option("--config", type=PATH, help="Other settings for every row, as for fidnet-train.")
@click.option("--table", "tables", type=click.Choice([5, 6, 7]), multiple=True, default=(5, 6, 7))
def main(
    data: Path, test: Path, out: Path, budget: int | None, config: Path | None, tables: list[int]
) -> None:
    """Rows that are the same run in several tables are trained once."""
    shared = (read_config(config) if config else {}) | ({"steps": budget} if budget else {})
    settings, pack = choose_settings(None, shared), RunDirectory(out).pack
    scenes = list(read_scenes([test], ReadOptions()))
    if not pack.exists():
        pack_data(data, RunDirectory(out), settings)

    @cache
    def score(network: NetworkConfig, fourier_weight: float) -> dict[str, float]:
        row = {
            "variant": network.variant,
            "spatial_width": network.spatial_width,
            "spectral_width": network.spectral_width,
            "fourier_weight": fourier_weight,
        }
        run = RunDirectory(out / "_".join(map(str, row.values())))
        trainer = train(pack, run.path, "paper", True, None, **shared | row)
        if trainer.progress.step < trainer.total_steps:
            raise click.ClickException(f"{run.path} is unfinished; run this again to go on")
        scores = score_scenes(open_denoiser(run.best, plain=True), scenes, ["mixture"])
        return average_by_case(scores)[0].denoised

    nominal = Settings().fourier_weight
    rows: dict[int, list[tuple[NetworkConfig, float, float | None]]] = {
        5: [(row.network, 0.0, row.psnr_without_fourier_loss) for row in TABLE_5]
        + [(row.network, nominal, row.psnr) for row in TABLE_5],
        6: [(row.network, nominal, row.psnr) for row in TABLE_6],
        7: [(NetworkConfig(), weight, psnr) for weight, psnr in TABLE_7],
    }
    header = (
        "variant",
        "C_SFR",
        "C_Spec",
        "loss weight",
        "PSNR",
        "whole-band SSIM",
        "SAM",
        "paper",
    )
    for table in tables:
        lines = []
        for network, weight, published in rows[table]:
            ours = score(network, weight)
            name = (network.variant, network.spatial_width, network.spectral_width, weight)
            scores = (f"{ours['psnr']:.2f}", f"{ours['whole_band_ssim']:.4f}", f"{ours['sam']:.4f}")
            lines.append((*name, *scores, f"{published:.2f}"))
        print(f"Table {table}\n{format_table(header, lines)}")
    print("The paper's PSNR is on Washington DC, after training on ICVL.")
    if replace(settings, crop=0) != Settings():
        print(f"This is NOT the paper's recipe, so it does not reproduce these tables: {shared}")


if __name__ == "__main__":
    main()
