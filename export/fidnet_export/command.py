"""The fidnet-export command."""

from pathlib import Path

import click

import fidnet
from fidnet_export.contracts import describe_camera, describe_network
from fidnet_runtime import InputError
from fidnet_runtime.export_api import (
    ENGINE_SUFFIXES,
    Camera,
    ModelFile,
    check_destination,
    describe_missing_builder,
    export_engine,
    read_exported_file,
)
from fidnet_runtime.training_api import PATH, Command, require_extra


@click.command(cls=Command)
@click.option(
    "--ckpt", "checkpoint", type=PATH, help="The checkpoint to export; default is the bundled one."
)
@click.option(
    "-o", "--output", type=PATH, help="The model file [default: CKPT or CAMERA with .onnx]."
)
@click.option("--fp16", is_flag=True, help="Use half precision wherever it cannot overflow.")
@click.option("--int8", is_flag=True, help="Use 8-bit integers in the UNet's convolutions.")
@click.option(
    "--calibrate", type=PATH, multiple=True, metavar="CUBE...", help="Noisy cubes for --int8."
)
@click.option("--camera", type=PATH, help="Export the whole job for this file of fidnet fit.")
@click.option(
    "--rows",
    type=click.IntRange(8),
    default=48,
    help="With --camera, the rows of a block [default: 48].",
)
@click.argument("more_cubes", nargs=-1, type=PATH, metavar="")
def main(
    checkpoint: Path | None,
    output: Path | None,
    fp16: bool,
    int8: bool,
    calibrate: tuple[Path, ...],
    camera: Path | None,
    rows: int,
    more_cubes: tuple[Path, ...],
) -> None:
    """Export a checkpoint to ONNX, check it, and write its TensorRT engine beside it."""
    require_extra("export", "torch", "onnx", "onnxscript")
    if int8 != bool(calibrate) or (more_cubes and not calibrate):
        raise InputError(
            "cubes are for INT8 alone, which needs them; write --int8 --calibrate CUBE..."
        )
    if int8 and fp16:
        raise InputError("an INT8 model keeps its other layers in FP32; drop --fp16")
    if camera and int8:
        raise InputError("the whole job cannot be in INT8; use --fp16")
    if (source := camera or checkpoint) is None:
        raise InputError("there is nothing to export; give --ckpt or --camera")
    network = fidnet.load_checkpoint(checkpoint or "default")
    output = output or source.with_suffix(".onnx")
    if output.suffix in ENGINE_SUFFIXES:
        raise InputError(f"-o names the ONNX file; give {output.with_suffix('.onnx')}")
    for path in (output, engine_path := output.with_suffix(".engine")):
        check_destination(path, source, checkpoint or source, *calibrate, *more_cubes)
    if camera:
        from fidnet_export.camera import export_camera

        export_camera(fitted := Camera.read(camera), network, output, rows, fp16)
        click.echo(f"Wrote {output}\n{describe_camera(fitted, rows)}")
    else:
        from fidnet_export.exporter import export_model

        parity = export_model(network, output, fp16, calibrate + more_cubes)
        info = ModelFile.read(output).info
        click.echo(f"Wrote {output} ({info.precision}); parity with PyTorch: {parity:.1f} dB")
        click.echo(describe_network(info))
    if problem := describe_missing_builder():
        stale = f"{engine_path} is from an earlier export. " if engine_path.exists() else ""
        click.echo(f"{stale}No engine was built: {problem}")
    else:
        click.echo(export_engine(read_exported_file(output), engine_path))
