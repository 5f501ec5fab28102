"""The folder of compiled programs is private, bounded and never needed."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from helpers import compilations

from numpyro_bnp.runtime import compiled, disk_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv(disk_cache.VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "numpyro_bnp"


def test_it_is_on_and_private_by_default(folder):
    disk_cache.write("key", [1])
    assert disk_cache.read("key") == [1] and folder.stat().st_mode & 0o077 == 0
    folder.chmod(0o777)  # anyone could now put code there
    assert disk_cache.read("key") is None


def test_it_can_be_switched_off_or_be_out_of_reach(folder, monkeypatch):
    (file := folder.parent / "file").touch()
    for value in "off", str(file / "below"):
        monkeypatch.setenv(disk_cache.VARIABLE, value)
        disk_cache.write("key", 1)
        assert disk_cache.read("key") is None and list(folder.parent.iterdir()) == [file]


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 3500)
    for age, key in enumerate("abc"):
        disk_cache.write(key, os.urandom(1000))
        os.utime(folder / f"{key}.program", (age, age))
    (folder / "notes.txt").write_text("These are not ours.")
    disk_cache.read("a")
    disk_cache.write("d", os.urandom(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d", "notes"]


def test_a_reader_never_sees_half_an_entry(folder):
    values = [bytes([i]) + os.urandom(200_000) for i in range(40)]
    disk_cache.write("key", values[0])

    def write_and_read(value):
        disk_cache.write("key", value)
        return disk_cache.read("key")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, values)) <= set(values)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:99] + x[:98:-1]])
def test_a_damaged_entry_is_compiled_and_written_again(folder, monkeypatch, damage):
    settings = jax.config.values

    def compiles():
        monkeypatch.setattr(compiled, "_programs", compiled._Recent())
        with compilations() as names:
            found = compiled.jit(lambda x: 3 * x)(np.float32(2))
        assert float(found) == 6 and jax.typeof(found) == jax.typeof(np.float32(6))
        return len(names)

    assert [compiles(), compiles()] == [1, 0]
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [1, 0] and jax.config.values == settings
