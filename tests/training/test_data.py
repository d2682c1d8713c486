import logging
from collections import Counter

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat

from fidnet.data.pack import write_pack
from fidnet.data.patches import list_patches, split_by_scene
from fidnet.data.scenes import ReadOptions, Scene, read_scene, read_scenes
from fidnet.training.batches import iterate_band_pairs
from fidnet.training.distributed_context import DistributedContext
from fidnet.training.settings import Settings
from fidnet_runtime import InputError
from tests.support import generate_random_tile, generate_scene, get_shared_file

COUNTS = (generate_scene(20, 24, 12) * 60_000).astype(np.uint16)
UNIT = ((COUNTS - COUNTS.min()) / np.ptp(COUNTS)).transpose(2, 0, 1)


def save_bands(directory, images):
    directory.mkdir(parents=True)
    for number, image in enumerate(images, 1):
        image.save(directory / f"toys_ms_{number}.png")
    (directory / "toys_RGB.bmp").write_bytes(b"a preview")


def write_test_pack(tmp_path, *cubes):
    write_pack(tmp_path / "data.h5", [Scene(f"s{n}", cube) for n, cube in enumerate(cubes)])
    return tmp_path / "data.h5"


def test_every_kind_of_file_gives_the_same_scene_and_others_are_named(tmp_path, caplog):
    np.save(tmp_path / "a.npy", COUNTS)
    np.savez(tmp_path / "b.npz", cube=COUNTS, nm=np.arange(12))
    savemat(tmp_path / "c.mat", {"Y": COUNTS.reshape(-1, 12, order="F").T, "nRow": 20, "nCol": 24})
    with h5py.File(tmp_path / "icvl.mat", "w", userblock_size=512) as file:
        file.update(rad=COUNTS.T.astype(float), rgb=np.ones((3, 24, 20)), bands=np.ones((12, 1)))
    save_bands(tmp_path / "toys_ms/toys_ms", map(Image.fromarray, COUNTS.transpose(2, 0, 1)))
    (tmp_path / "notes.txt").write_text("no cube")
    np.save(tmp_path / "blank.npy", np.zeros((9, 9, 9)))

    with caplog.at_level(logging.WARNING):
        scenes = list(read_scenes([tmp_path], ReadOptions()))
    assert [s.name for s in scenes] == ["a.npy", "b.npz", "c.mat", "icvl.mat", "toys_ms/toys_ms"]
    for item in scenes:
        np.testing.assert_allclose(item.cube, UNIT, atol=1e-6)
    assert "notes.txt" in caplog.text
    assert "blank.npy" in caplog.text


def test_rgba_bands_are_read_as_grey(tmp_path):
    bands = (UNIT * 255).round().astype(np.uint8)
    save_bands(tmp_path / "toys", [Image.fromarray(band).convert("RGBA") for band in bands])
    np.testing.assert_allclose(read_scene(tmp_path / "toys", ReadOptions()), bands / 255, atol=1e-6)


def test_numbered_previews_do_not_hide_the_cubes_beside_them(tmp_path):
    for number in range(3):
        np.save(tmp_path / f"scene_{number}.npy", COUNTS)
        Image.new("L", (4, 4), number).save(tmp_path / f"scene_{number}.png")
    assert len(list(read_scenes([tmp_path], ReadOptions()))) == 3


@pytest.mark.parametrize(
    ("fill", "nodata"), [(np.nan, None), (-9999, None), (-3.4028235e38, None), (65535, 65535)]
)
def test_fill_values_do_not_affect_the_scale(tmp_path, fill, nodata):
    cube = np.pad(COUNTS.astype(np.float32), [(0, 2), (0, 0), (0, 1)], constant_values=fill)
    np.save(tmp_path / "holes.npy", cube)
    read = read_scene(tmp_path / "holes.npy", ReadOptions(nodata=nodata))
    np.testing.assert_allclose(read[:, :20], UNIT, atol=1e-6)
    assert np.isnan(read[:, 20:]).all()


def test_cropping_comes_before_scaling(tmp_path):
    np.save(tmp_path / "a.npy", COUNTS)
    center = UNIT[:, 6:14, 8:16]
    expected = (center - center.min()) / np.ptp(center)
    np.testing.assert_allclose(
        read_scene(tmp_path / "a.npy", ReadOptions(crop=8)), expected, atol=1e-6
    )


def test_the_shared_training_directory_works_as_it_is():
    assert len(list(read_scenes([get_shared_file("data/train")], ReadOptions()))) == 15


def test_a_scene_of_1024_gives_the_papers_530_patches(tmp_path):
    patches = list_patches(
        write_test_pack(tmp_path, generate_random_tile(1, 1024, 1024)), 64, 31
    ).patches
    assert list(Counter(patch.key for patch in patches).values()) == [256, 225, 49]


def test_patches_hold_the_scene_at_three_scales_in_eight_orientations(tmp_path):
    cube = generate_random_tile(3, 32, 32)
    patch_set = list_patches(write_test_pack(tmp_path, cube), 8, 31)
    transposed = patch_set.read([0] * 8, range(8))
    np.testing.assert_allclose(transposed[0], cube[:, :8, :8], atol=3e-4)
    assert len(transposed.unique(dim=0)) == 8
    quarter = cube.reshape(3, 8, 4, 8, 4).mean(axis=(2, 4))
    np.testing.assert_allclose(patch_set.read([-1], [0])[0], quarter, atol=3e-4)


def test_nodata_are_never_in_a_patch_and_short_scenes_are_mirrored(tmp_path):
    with_nodata = 0.5 + generate_random_tile(9, 24, 24) / 2
    with_nodata[4, 10, 10] = np.nan
    patch_set = list_patches(
        write_test_pack(tmp_path, with_nodata, 0.5 + generate_random_tile(2, 5, 9) / 2), 8, 6
    )
    count = len(patch_set.patches)
    batch = patch_set.read(range(count), [1] * count)
    assert patch_set.scenes == ["s0", "s1"]
    assert batch.shape == (count, 6, 8, 8)
    assert batch.min() > 0.49


def test_validation_takes_whole_scenes(tmp_path):
    patch_set = list_patches(write_test_pack(tmp_path, *generate_random_tile(20, 2, 16, 16)), 8, 2)
    training, validation = split_by_scene(patch_set, ())
    assert (len(training.scenes), len(validation.scenes)) == (18, 2)
    assert not set(training.scenes) & set(validation.scenes)
    assert split_by_scene(patch_set, ["s3", "s1[89]"])[1].scenes == ["s3", "s18", "s19"]
    for patterns in (["*"], ["absent"]):
        with pytest.raises(InputError, match="matches"):
            split_by_scene(patch_set, patterns)


def test_an_epoch_shows_each_patch_once_however_many_processes_share_it(tmp_path):
    patch_set = list_patches(write_test_pack(tmp_path, generate_random_tile(3, 8, 80)), 8, 3)
    settings, cpu = Settings(batch_size=5), torch.device("cpu")

    def read_epoch(rank, size):
        return list(
            iterate_band_pairs(patch_set, settings, DistributedContext(cpu, rank, size), range(2))
        )

    alone = read_epoch(0, 1)
    assert len(torch.cat([clean for _, clean in alone]).flatten(1).sort()[0].unique(dim=0)) == 10
    for whole, first, second in zip(alone, read_epoch(0, 2), read_epoch(1, 2), strict=True):
        assert torch.equal(whole[0], torch.cat([first[0], second[0]]))
