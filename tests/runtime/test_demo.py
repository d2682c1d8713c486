import numpy as np
from click.testing import CliRunner
from PIL import Image

from fidnet_runtime.cli import main
from tests.support import assert_input_error


def test_the_demo_draws_a_cleaner_band_and_credits_its_data(in_tmp_path):
    assert "CC BY 3.0" in CliRunner().invoke(main, ["demo"]).output
    picture = np.asarray(Image.open("fidnet-demo.png").convert("L"), float)
    before, after = (np.abs(np.diff(picture[top : top + 150, 270:430])).mean() for top in (40, 222))
    assert after < before / 2
    assert_input_error(CliRunner().invoke(main, ["demo"]), "--overwrite")
