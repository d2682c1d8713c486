"""MAT, .npz, HDF5 and netCDF: files of named arrays."""

import io
import struct
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
from scipy.io import loadmat, savemat

from fidnet_runtime import InputError, survey_file
from fidnet_runtime.io import chunks, mat
from tests.support import generate_counts, read_back

CUBE = generate_counts().astype(np.float32)


def pack_element(type_code, payload):
    """One data element of a MAT 5 file."""
    return struct.pack("<II", type_code, len(payload)) + payload + bytes(-len(payload) % 8)


def pack_matrix(matlab_class, *parts):
    return pack_element(14, pack_element(6, struct.pack("<II", matlab_class, 0)) + b"".join(parts))


def pack_as_bytes(matlab_class, name, shape, content):
    dimensions = pack_element(5, struct.pack(f"<{len(shape)}i", *shape))
    return pack_matrix(matlab_class, dimensions, pack_element(1, name), pack_element(2, content))


def create_v5_file(variables):
    buffer = io.BytesIO()
    savemat(buffer, variables)
    return buffer.getvalue()


@pytest.mark.parametrize("compressed", [False, True])
def test_mat_keeps_the_name_and_the_other_variables(add_one, compressed):
    others = {"nm": [[400.0, 410]], "site": "Pavia", "meta": {"gain": 2j}, "mask": CUBE > 300}
    savemat("in.mat", {"scene": CUBE, **others}, do_compression=compressed)
    add_one("in.mat", "once.mat")
    add_one("once.mat", "out.mat")
    before, after = loadmat("in.mat"), loadmat("out.mat")
    np.testing.assert_array_equal(after["scene"], CUBE + 2)
    assert all(repr(after[name]) == repr(before[name]) for name in others)
    assert after["fidnet_model"] == "a test function"


def test_matlab_objects_survive_with_the_pointer_to_their_data(add_one):
    names = [pack_element(1, name) for name in (b"title", b"MCOS", b"string")]
    text_object = pack_matrix(17, *names, pack_as_bytes(9, b"", (1, 1), b"\1"))
    object_data = pack_as_bytes(9, b"", (1, 8), b"12345678")
    small_doubles = pack_as_bytes(6, b"scene", (2, 2, 2), bytes(range(8)))
    Path("in.mat").write_bytes(create_v5_file({}) + small_doubles + text_object + object_data)
    add_one("in.mat", "out.mat")
    assert read_back("out.mat").ravel("F").tolist() == list(range(1, 9))
    assert read_back("out.mat").dtype == np.uint8
    assert Path("out.mat").read_bytes()[128 + 16] == 6  # MATLAB still sees doubles
    written = Path("out.mat").read_bytes()
    assert written.endswith(text_object + object_data)
    assert written[struct.unpack_from("<Q", written, 116)[0] :] == object_data


def test_mat_73_is_read_in_matlabs_order_and_stays_73(add_one):
    with h5py.File("in.mat", "w", userblock_size=512) as file:
        file.create_dataset("rad", data=CUBE.T).attrs["MATLAB_class"] = np.bytes_("single")
        file["bands"] = np.arange(400.0, 405)
    assert add_one("in.mat", "out.mat", dtype="float64").shape == CUBE.shape
    with h5py.File("out.mat") as file:
        np.testing.assert_array_equal(file["rad"], CUBE.T + 1)
        assert (file["rad"].attrs["MATLAB_class"], file["bands"][0]) == (b"double", 400)


def test_a_bands_by_pixels_matrix_is_a_cube_and_is_written_back_as_a_matrix(add_one):
    cube = generate_counts(20, 30, 3)
    matrix = cube.reshape(600, 3, order="F").T
    savemat("in.mat", {"Y": matrix, "nRow": np.uint8(20), "nCol": np.uint8(30)})
    np.testing.assert_array_equal(read_back("in.mat"), cube)
    add_one("in.mat", "out.mat")
    np.testing.assert_array_equal(loadmat("out.mat")["Y"], matrix + 1)


def test_mat_5_past_its_limit_is_rejected_before_any_work(add_one, monkeypatch):
    np.save("in.npy", CUBE)
    savemat("in.mat", {"scene": CUBE})
    monkeypatch.setattr(mat, "MAX_IN_MEMORY_BYTES", 1000)
    for source, target in (("in.npy", "out.mat"), ("in.mat", "out.npy")):
        with pytest.raises(InputError, match="2 GB"):
            add_one(source, target)


@pytest.mark.parametrize("order", ["C", "F"])
def test_npz_keeps_its_layout_and_other_arrays_without_unpickling_them(add_one, order):
    scene = np.array(CUBE.transpose(2, 0, 1), order=order)
    np.savez_compressed("in.npz", scene=scene, wavelength_nm=range(400, 405), notes={"a": "b"})
    assert add_one("in.npz", "out.npz").shape == CUBE.shape
    written = np.load("out.npz", allow_pickle=True)
    np.testing.assert_array_equal(written["scene"], scene + 1)
    assert (written["wavelength_nm"][0], written["notes"].item()) == (400, {"a": "b"})


def test_several_cubes_need_a_name(add_one):
    savemat("in.mat", {"noisy": CUBE, "truth": 2 * CUBE})
    with pytest.raises(InputError, match=r"noisy, truth.*`variable`"):
        add_one("in.mat", "out.npy")
    with pytest.raises(InputError, match="no array 'other'"):
        add_one("in.mat", "out.npy", variable="other")
    np.testing.assert_array_equal(read_back("in.mat", variable="truth"), 2 * CUBE)


def test_other_variables_move_between_containers(add_one):
    savemat("in.mat", {"data": CUBE, "map": np.eye(3), "site": "Pavia"})
    for source, target in (("in.mat", "a.h5"), ("a.h5", "b.npz"), ("b.npz", "out.mat")):
        add_one(source, target)
    written = loadmat("out.mat")
    np.testing.assert_array_equal(written["map"], np.eye(3))
    np.testing.assert_array_equal(written["data"], CUBE + 3)
    assert written["site"] == "Pavia"


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_netcdf_keeps_its_dimensions_attributes_and_fill(add_one, dtype):
    cube = generate_counts().astype(np.int16)
    cube[2, 3] = -1
    with netCDF4.Dataset("in.nc", "w") as file:
        file.title = "Café"
        for name, size in zip(("x", "band", "y"), (14, 5, 9), strict=True):
            file.createDimension(name, size)
        file.createVariable("wavelength", "f4", ("band",))[:] = range(400, 405)
        group = file.createGroup("science")
        data = group.createVariable("rad", "i2", ("x", "band", "y"), zlib=True, fill_value=-1)
        data[:] = cube.transpose(1, 2, 0)
        data.scale_factor = 0.5
    assert add_one("in.nc", "out.nc", dtype=dtype).shape == cube.shape
    with netCDF4.Dataset("out.nc") as file:
        data = file["science/rad"]
        assert (file.title, data.dimensions, data.dtype) == (
            "Café",
            ("x", "band", "y"),
            dtype or "i2",
        )
        assert (data.filters()["zlib"], data.fidnet_model) == (True, "a test function")
        expected = np.where(cube == -1, 0, (cube + 1) / 2).transpose(1, 2, 0)
        np.testing.assert_array_equal(data[:].filled(0), expected)
    assert survey_file("out.nc").metadata.wavelengths[4] == 404


def test_virtual_dataset_sources_are_unchanged(add_one, tmp_path):
    with h5py.File("behind.h5", "w") as file:
        file["cube"] = CUBE
    layout = h5py.VirtualLayout(CUBE.shape, CUBE.dtype)
    layout[...] = h5py.VirtualSource(tmp_path / "behind.h5", "cube", CUBE.shape)
    with h5py.File("in.h5", "w") as file:
        file.create_virtual_dataset("cube", layout)
    add_one("in.h5", "out.h5")
    np.testing.assert_array_equal(read_back("behind.h5"), CUBE)
    np.testing.assert_array_equal(read_back("out.h5"), CUBE + 1)


def test_oversized_chunks_are_copied_through_a_temporary_file(add_one, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_BLOCK_BYTES", 100)
    monkeypatch.setattr(chunks, "_SLAB_BYTES", 400)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("cube", data=CUBE, chunks=(8, 3, 2), compression="gzip")
    add_one("in.h5", "out.h5")
    with h5py.File("out.h5") as file:
        np.testing.assert_array_equal(file["cube"], CUBE + 1)
