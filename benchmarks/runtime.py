"""Cost, latency and memory of plain PyTorch and each backend, beside the paper's Table 4."""

import json
import re
import tempfile
from dataclasses import asdict
from pathlib import Path

import click

import fidnet
from contenders import PYTORCH_BACKENDS, Measurement, time_backend, time_pytorch
from fidnet_runtime.backends import BACKEND_NAMES
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.core.errors import FIDNetError, InputError, require_extra
from fidnet_runtime.model.file import DEFAULT_MODEL
from measuring import describe_processor, run_in_new_process
from paper import TABLE_4, TABLE_4_HARDWARE

_TABLE_4_COLUMNS = ("method", "psnr", "parameters_m", "gflops", "seconds")


@click.command(cls=Command)
@click.option("--size", default="512x512x31", show_default=True, help="ROWSxCOLUMNSxBANDS.")
@click.option("--ckpt", "checkpoint", type=PATH, help="[default: random weights, just as fast]")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables.")
def main(size: str, checkpoint: Path | None, repeats: int, as_json: bool) -> None:
    """Time plain PyTorch and each backend present, from array to array."""
    require_extra("train", "torch")
    # Imported here, or every timed process would count PyTorch's memory.
    from cost import count_cost

    network = fidnet.load_checkpoint(checkpoint) if checkpoint else fidnet.FIDNet()
    shape = _parse_size(size, network.info.size_multiple)
    cost = count_cost(network.config, shape)
    measurements, absent = _measure(network, shape, repeats)
    if as_json:
        paper = [dict(zip(_TABLE_4_COLUMNS, row, strict=True)) for row in TABLE_4]
        report = {
            "shape": shape,
            "processor": describe_processor(),
            "repeats": repeats,
            **asdict(cost),
            "measurements": [asdict(measurement) for measurement in measurements],
            "not_measured": absent,
            "paper": {"hardware": TABLE_4_HARDWARE, "table_4": paper},
        }
        print(json.dumps(report, indent=2))
        return
    print(
        "{} x {} x {}: ".format(*shape),
        f"{cost.parameters:,} parameters, {cost.multiply_accumulates / 1e9:,.1f} G multiply-",
        f"accumulates, {cost.flops / 1e9:,.1f} GFLOPs (FFTs: {cost.fft_flops / 1e9:.1f})\n",
        sep="",
    )
    _print_times(measurements, absent, repeats)


def _parse_size(size: str, multiple: int) -> tuple[int, int, int]:
    match = re.fullmatch(r"([1-9]\d*)[x,]([1-9]\d*)[x,]([1-9]\d*)", size)
    if not match or int(match[1]) % multiple or int(match[2]) % multiple:
        raise InputError(
            f"cannot use --size {size}; write it like 512x512x31, with rows and columns in "
            f"multiples of {multiple}, which plain PyTorch needs"
        )
    return int(match[1]), int(match[2]), int(match[3])


def _measure(
    network: "fidnet.FIDNet", shape: tuple[int, ...], repeats: int
) -> tuple[list[Measurement], list[str]]:
    """Return the measurements, and why any backend has none."""
    import torch

    with tempfile.TemporaryDirectory() as directory:
        checkpoint, model = Path(directory, "network.pt"), Path(directory, "network.onnx")
        fidnet.save_checkpoint(network, checkpoint)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        click.echo("Timing plain PyTorch", err=True)
        measurements = [run_in_new_process(time_pytorch, checkpoint, device, shape, repeats)]
        if device == "cuda":
            runs = [(checkpoint, name) for name in PYTORCH_BACKENDS] + [(Path("default"), "tuned")]
            measurements += [run_in_new_process(time_backend, *run, shape, repeats) for run in runs]
        try:
            require_extra("export", "onnx", "onnxscript")
        except FIDNetError as error:
            return measurements, [f"cannot time the backends: {error}"]
        from fidnet_export.exporter import export_model

        export_model(network, model, fp16=True)
        absent = []
        for backend in BACKEND_NAMES:
            click.echo(f"Trying {backend}", err=True)
            try:
                for path in (model, DEFAULT_MODEL):
                    measurements.append(
                        run_in_new_process(time_backend, path, backend, shape, repeats)
                    )
            except FIDNetError as error:
                absent.append(str(error))
    return measurements, absent


def _print_times(measurements: list[Measurement], absent: list[str], repeats: int) -> None:
    print(f"Measured on {describe_processor()}; {repeats} runs after warm-up")
    plain = measurements[0].latency.median_s
    rows = [
        (
            row.name,
            row.latency,
            f"{plain / row.latency.median_s:.1f}",
            f"{row.peak_host_mb:,.0f}",
            f"{row.peak_gpu_mb:,.0f}" if row.peak_gpu_mb else "-",
        )
        for row in measurements
    ]
    print(
        format_table(
            ("path", "median, 99%, worst s", "x plain", "peak host MB", "peak GPU MB"), rows
        )
    )
    print(*absent, sep="\n", end="\n\n")
    print(f"The paper's Table 4: 512 x 512 x 31 on an {TABLE_4_HARDWARE}, so not comparable")
    published = [[cell or "-" for cell in row] for row in TABLE_4]
    print(format_table(("method", "PSNR", "params (M)", "GFLOPS", "seconds"), published))


if __name__ == "__main__":
    main()
