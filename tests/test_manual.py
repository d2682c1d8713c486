"""The manual's examples run, its links lead somewhere, and its reference is up to date."""

import json
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from fidnet.training.command import main as train_command
from fidnet_export.command import main as export_command
from fidnet_runtime import read_cube
from fidnet_runtime.cli import main
from fidnet_runtime.report.demo import load_demo_cube
from tests.support import ROOT, generate_random_tile, run_fidnet

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_commands_and_snippets_run(in_tmp_path, page):
    """Those that install the package, or run these tests, are left to CI itself."""
    blocks, names = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.S), {}
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        for line in re.findall(r"^fidnet (.*)", code, re.MULTILINE):
            result = run_fidnet(*shlex.split(line))
            assert result.exit_code == 0, result.output
    assert names["clean"].shape == (88, 88, 200)
    assert Path("report.html").exists()


def test_the_readme_trains_exports_and_uses_a_network(in_tmp_path):
    """The commands run as typed, except that training is shortened."""
    commands = {"fidnet-train": train_command, "fidnet-export": export_command, "fidnet": main}
    lines = re.findall(r"^    (fidnet.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    np.savez("pines.npz", cube=load_demo_cube()[:48, :48, :40])
    for program, *arguments in map(shlex.split, lines):
        if program == "fidnet-train":
            arguments += ["--steps", "2", "--validation-patches", "4", "--exposures-kept", "4"]
        result = CliRunner().invoke(commands.pop(program), arguments)
        assert result.exit_code == 0, result.output
    assert not commands
    assert read_cube("tuned.tif").metadata.other["fidnet_model"].startswith("best.onnx")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_tutorial_quotes_the_sentences_of_the_verdict(default):
    def remove_numbers(sentences):
        return [
            re.sub(r" and \d+ more|[\d.,%-]+ ?", "", sentence).strip() for sentence in sentences
        ]

    quoted = re.search(r"```text\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)[1]
    actual = default.run(load_demo_cube()).verdict
    assert remove_numbers(quoted.splitlines()) == remove_numbers(actual)


def test_the_api_page_matches_the_docstrings():
    generator = runpy.run_path(str(ROOT / "docs/make_api.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["render_page"](), (
        "run python docs/make_api.py"
    )


def test_every_json_key_and_option_is_documented(in_tmp_path):
    np.save("in.npy", generate_random_tile(8, 8, 3))
    manual = "".join(page.read_text() for page in PAGES)
    for arguments in (("denoise", "in.npy", "out.npy"), ("info", "in.npy")):
        for key in json.loads(run_fidnet(*arguments, "--json").stdout):
            assert f"`{key}`" in manual
    for command in main.commands.values():
        for option in command.params:
            names = [name for name in option.opts + option.secondary_opts if name.startswith("-")]
            assert not names or any(name in manual for name in names)
