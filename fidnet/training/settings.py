"""Every setting, declared once for the command line, config files and the run directory."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

import click

from fidnet.config import NetworkConfig, Variant
from fidnet.data.cases import NOISE_CASES, NoiseCase
from fidnet_runtime import InputError
from fidnet_runtime.training_api import LAYOUTS, Domain


class _ListOf(click.ParamType):  # type: ignore[type-arg]
    """A JSON list, or comma-separated words."""

    name = "a,b,..."

    def __init__(self, item: Any) -> None:
        self._item = item

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        items = value.split(",") if isinstance(value, str) else value
        return tuple(self._item.convert(item, param, ctx) for item in items)


def _define_setting(
    default: Any, option_type: Any, explanation: str, is_changeable: bool = False
) -> Any:
    """Define a setting. If `is_changeable`, it may differ when a run is resumed."""
    return field(
        default=default,
        metadata={"type": option_type, "help": explanation, "is_changeable": is_changeable},
    )


ARCHITECTURE = (
    "variant",
    "spatial_width",
    "spectral_width",
    "norm",
    "residual",
    "domain",
    "folded",
    "depth",
)

_COUNT, _POSITIVE = click.IntRange(0), click.IntRange(1)
_AMOUNT, _BETA = click.FloatRange(0), click.FloatRange(0, 1, max_open=True)


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's recipe."""

    variable: str | None = _define_setting(
        None, click.STRING, "The cube's name in files with several."
    )
    noisy_variable: str | None = _define_setting(
        None, click.STRING, "The name of the cube in --noisy, if it differs."
    )
    layout: str | None = _define_setting(
        None,
        click.Choice(LAYOUTS),
        "Axis order of bare arrays; hwb unless the samples contradict it.",
    )
    nodata: float | None = _define_setting(None, click.FLOAT, "A value that marks no-data samples.")
    crop: int = _define_setting(
        0, _COUNT, "Keep each scene's centre square of this side; 0 keeps all."
    )
    patch_size: int = _define_setting(
        64, click.IntRange(8), "Side of a patch; a multiple of 4, or of 8 if folded."
    )
    patch_bands: int = _define_setting(31, _POSITIVE, "Adjacent bands, or components, in a patch.")
    validation_scenes: tuple[str, ...] = _define_setting(
        (), _ListOf(click.STRING), "Names or patterns of scenes to hold out; if none, a tenth."
    )
    validation_patches: int = _define_setting(32, _POSITIVE, "Most patches scored in a validation.")
    noise: tuple[NoiseCase, ...] = _define_setting(
        ("gaussian", "impulse", "stripes", "deadlines"),
        _ListOf(click.Choice(NOISE_CASES)),
        f"Cases used in rotation, from {', '.join(NOISE_CASES)}.",
    )

    synthetic_share: float = _define_setting(
        0.0, click.FloatRange(0, 1), "Fraction of synthetic scenes, for a network of components."
    )
    clean_scenes: bool = _define_setting(
        False, click.BOOL, "Take the scenes as the truth, without measuring their own noise."
    )
    patches_per_exposure: int = _define_setting(
        24, _POSITIVE, "Patches cut from each run of the spectral stage; raise it on a GPU."
    )
    exposures_kept: int = _define_setting(
        400, _POSITIVE, "Runs of the spectral stage that patches are drawn from; 1.5 MB each."
    )

    init: str | None = _define_setting(
        None, click.STRING, "Fine-tune this checkpoint; default is the bundled one."
    )
    variant: Variant = _define_setting(
        "fidnet", click.Choice(get_args(Variant)), "A row of Table 5."
    )
    spatial_width: int = _define_setting(
        12, _POSITIVE, "Channels of the per-band parts, or if folded of the Fourier branch."
    )
    spectral_width: int = _define_setting(12, _POSITIVE, "Channels of the UNet.")
    norm: bool = _define_setting(True, click.BOOL, "Normalise the features of each band.")
    residual: bool = _define_setting(False, click.BOOL, "Add the input to the output.")
    domain: Domain = _define_setting(
        "bands", click.Choice(get_args(Domain)), "Denoise bands, or spectral components."
    )
    folded: bool = _define_setting(
        False, click.BOOL, "Take the components as channels of a 2-D UNet."
    )
    depth: int = _define_setting(1, _POSITIVE, "Blocks in each coarser stage of a folded network.")

    pixel_loss: str = _define_setting(
        "l1", click.Choice(["l1", "rms"]), "Mean absolute error, or each patch's RMS error."
    )
    fourier_weight: float = _define_setting(
        0.01, _AMOUNT, "Weight of the amplitude and phase loss."
    )
    batch_size: int = _define_setting(16, _POSITIVE, "Patches in a step, over all processes.")
    optimizer: str = _define_setting(
        "adam", click.Choice(["adam", "muon"]), "Muon learns in fewer steps."
    )
    learning_rate: float = _define_setting(2e-4, _AMOUNT, "The rate at the start.")
    schedule: str = _define_setting(
        "halve", click.Choice(["halve", "cosine"]), "Halve the rate at 80%, or decay it to 0."
    )
    beta1: float = _define_setting(0.9, _BETA, "Adam's first beta.")
    beta2: float = _define_setting(0.99, _BETA, "Adam's second beta.")
    seed: int = _define_setting(0, _COUNT, "Seeds the weights, the order and the noise.")
    epochs: int = _define_setting(50, _POSITIVE, "Passes over the patches.", is_changeable=True)
    steps: int = _define_setting(
        0, _COUNT, "Train this many steps instead; 0 uses epochs.", is_changeable=True
    )

    validate_every: int = _define_setting(
        0, _COUNT, "Steps between validations; 0 is an epoch.", is_changeable=True
    )
    save_every: float = _define_setting(
        60.0, _AMOUNT, "Seconds between saves of last.pt.", is_changeable=True
    )
    time_limit: float = _define_setting(
        0.0, _AMOUNT, "Stop after these seconds; 0 is never.", is_changeable=True
    )
    device: str = _define_setting(
        "auto", click.Choice(["auto", "cpu", "cuda"]), "Where to train.", is_changeable=True
    )
    precision: str = _define_setting(
        "auto",
        click.Choice(["auto", "bf16", "fp32"]),
        "auto is bf16 where it is native.",
        is_changeable=True,
    )
    micro_batch: int = _define_setting(
        0,
        _COUNT,
        "Patches in one pass, which bounds memory; 0 suits the device.",
        is_changeable=True,
    )

    def __post_init__(self) -> None:
        if self.patch_size % (multiple := 8 if self.folded else 4):
            raise InputError(f"patch_size must be a multiple of {multiple}, got {self.patch_size}")
        for name, value in vars(self).items():
            if name != "nodata" and isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"{name} is {value}; give a finite number")
        if not self.noise:
            raise InputError(f"there is no noise case; choose from {', '.join(NOISE_CASES)}")
        _ = self.network  # raises on invalid widths

    @property
    def network(self) -> NetworkConfig:
        return NetworkConfig(
            training_tile=self.patch_size,
            training_bands=self.patch_bands,
            **{name: getattr(self, name) for name in ARCHITECTURE},
        )


CHANGEABLE_ON_RESUME = frozenset(
    entry.name for entry in fields(Settings) if entry.metadata["is_changeable"]
)

_DEFAULT: dict[str, Any] = {
    "domain": "components",
    "folded": True,
    "spatial_width": 16,
    "spectral_width": 32,
    "norm": False,
    "patch_size": 48,
    "patch_bands": 8,
    "noise": (
        *("gaussian", "sensor", "mixture") * 3,
        *("gaussian", "sensor", "counts", "counts", "speckle", "heavy_tails", "patchy_stripes"),
    ),
    "synthetic_share": 0.65,
    "validation_patches": 96,
    "pixel_loss": "rms",
    "fourier_weight": 0.0,
    "batch_size": 16,
    "optimizer": "muon",
    "learning_rate": 2e-3,
    "schedule": "cosine",
    "steps": 16_000,
    "validate_every": 1000,
    "patches_per_exposure": 64,
    "exposures_kept": 2000,
}
PRESETS: dict[str, dict[str, Any]] = {
    "default": _DEFAULT,
    "fine-tune": _DEFAULT
    | {"learning_rate": 2e-4, "steps": 1000, "validate_every": 100, "synthetic_share": 0.3},
    "paper": {},
    "quick": {
        "spatial_width": 8,
        "spectral_width": 4,
        "patch_size": 32,
        "patch_bands": 16,
        "batch_size": 2,
        "learning_rate": 4e-3,
        "schedule": "cosine",
        "steps": 1000,
        "validate_every": 200,
    },
}


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings in a JSON file, such as a run's settings.json."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error}); see a run's settings.json") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object; see a run's settings.json")
    return validate_settings(
        {name.replace("-", "_"): value for name, value in content.items()}, str(path)
    )


def validate_settings(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    declared = {entry.name: entry for entry in fields(Settings)}
    result: dict[str, Any] = {}
    for name, value in values.items():
        if name not in declared:
            raise InputError(f"{source} has an unknown setting {name!r}; see fidnet-train --help")
        if value is None and declared[name].default is None:
            result[name] = None
            continue
        try:
            # As text, like the command line's, so that 2.5 is no count and true no number.
            items = value if isinstance(value, list | tuple) else str(value)
            result[name] = declared[name].metadata["type"].convert(items, None, None)
        except (click.BadParameter, TypeError) as error:
            raise InputError(f"{source} has a bad {name}: {error}") from error
    return result
