import os
import stat
import subprocess
import sys

import pytest

from fidnet_runtime.backends import cache

CONCURRENT_BUILD_SCRIPT = """
import sys, time
from fidnet_runtime.backends.cache import load_or_build

def build():
    print("built")
    time.sleep(1)
    return b"engine"

assert load_or_build("engines", "model", build, bytes)[0] == b"engine"
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "home" / name)
    monkeypatch.setattr(cache.tempfile, "gettempdir", lambda: str(tmp_path / "temporary"))
    return tmp_path / "home"


def get(content, load=bytes, identity="model"):
    return cache.load_or_build("engines", identity, lambda: content, load)


def test_built_model_is_cached_with_private_permissions(home):
    _, path = get(b"first")
    assert get(b"second") == (b"first", path)
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b"F" + b[1:]])
def test_a_corrupt_entry_is_rebuilt(home, damage):
    _, path = get(b"first")
    path.write_bytes(damage(path.read_bytes()))
    assert get(b"second")[0] == get(b"third")[0] == b"second"


def test_a_file_that_no_longer_loads_is_rebuilt(home):
    get(b"stale")
    assert get(b"7", load=int)[0] == get(b"8", load=int)[0] == 7


def test_a_directory_that_others_can_write_is_not_used(home):
    get(b"planted")[1].parent.chmod(0o777)
    assert get(b"ours")[0] == b"ours"


def test_a_home_that_cannot_be_written_still_works(home):
    home.write_text("not a directory")  # unlike a mode, this stops root too
    _, path = get(b"first")
    assert get(b"second") == (b"first", path)
    path.parent.parent.rename(home.with_name("gone"))
    path.parent.parent.write_text("not a directory")
    assert get(b"third") == (b"third", None)


def test_the_oldest_entries_are_evicted(home, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_ENTRY_COUNT", 3)
    paths = [get(b"engine", identity=str(number))[1] for number in range(5)]
    assert sum(path.exists() for path in paths) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's cache directory")
def test_two_processes_that_start_together_build_once(tmp_path):
    options = {"env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, "stdout": subprocess.PIPE}
    both = [
        subprocess.Popen([sys.executable, "-c", CONCURRENT_BUILD_SCRIPT], **options)
        for _ in range(2)
    ]
    assert b"".join(process.communicate()[0] for process in both) == b"built\n"
    assert [process.returncode for process in both] == [0, 0]


def test_out_of_memory_is_not_reported_as_corruption(caplog):
    def load_without_memory(_):
        raise RuntimeError("Exception from src/inference/src/cpp/core.cpp:217:\ncan't alloc")

    _, path = cache.load_or_build("memory", "model", lambda: b"content", bytes)
    with pytest.raises(MemoryError):
        cache.load_or_build("memory", "model", lambda: b"other", load_without_memory)
    assert path.read_bytes().startswith(b"content")
    assert "damaged" not in caplog.text
