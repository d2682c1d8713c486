"""What a lean, offline install relies on. Each check needs an interpreter of its own."""

import configparser
import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT, generate_random_tile

WITHOUT_EXTRAS = "import sys; sys.modules.update(torch=None, onnx=None, onnxscript=None)\n"

# Python's sockets are refused and reported. ONNX Runtime's own are not visible from here, so its
# switch is checked at the moment that it is imported.
AUDITED_SCRIPT = """
import os, sys
SWITCHES = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}

def watch(event, arguments):
    if event.startswith("socket.") and event not in ("socket.__new__", "socket.gethostname"):
        os._exit(70)
    if event == "import" and arguments[0] in SWITCHES:
        if os.environ.get(SWITCHES[arguments[0]]) != "1":
            os._exit(71)

sys.addaudithook(watch)
"""


def run_command(prelude, module, *arguments, **options):
    code = f"{prelude}from {module} import main; main()"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_denoising_needs_no_extras_opens_no_socket_and_leaves_only_its_cache(
    exports, tmp_path, backend
):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} has no build for this platform")
    np.save(tmp_path / "in.npy", generate_random_tile(8, 8, 3))
    arguments = (
        "denoise",
        "in.npy",
        "out.mat",
        "--model",
        exports["fp16"].path,
        "--backend",
        backend,
    )
    # Bare, because the engines also stay quiet when they see a CI system's variables.
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    result = run_command(
        WITHOUT_EXTRAS + AUDITED_SCRIPT,
        "fidnet_runtime.cli",
        *arguments,
        cwd=tmp_path,
        env=environment,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".cache"] * (
        backend == "openvino"
    ) + ["in.npy", "out.mat"]
    assert not list(tmp_path.glob(".cache/[!f]*"))


@pytest.mark.parametrize(
    ("module", "words", "extra"),
    [
        ("fidnet_export.command", "--ckpt best.pt", "export"),
        ("fidnet.training.command", "--data cubes --out run", "train"),
        ("fidnet.evaluation.command", ". --model best.pt", "train"),
    ],
)
def test_a_missing_extra_is_named(module, words, extra):
    result = run_command(WITHOUT_EXTRAS, module, *words.split())
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"pip install '.[{extra}]'" in line


def test_every_package_is_listed_for_the_wheel():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    actual = {
        ".".join(marker.parent.relative_to(top.parent).parts)
        for top in (ROOT / "fidnet", ROOT / "export/fidnet_export", ROOT / "runtime/fidnet_runtime")
        for marker in top.rglob("__init__.py")
    }
    assert set(setup["options"]["packages"].split()) == actual
