"""The folder in which compiled programs outlive a process.

JAX's own cache cannot serve here. It is one setting for the whole process, which belongs to the
user, and it finds a program only after tracing it again. Nothing in this folder is needed, so an
entry that cannot be read or written is simply made again.
"""

import os
import pickle
import stat
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

#: The one switch: another place for the folder, or ``off``.
VARIABLE = "NUMPYRO_BNP_CACHE"
# The entries used longest ago are removed beyond these limits, which hold a few hundred models.
_MOST_BYTES, _MOST_ENTRIES = 2**29, 4000
_SUFFIX = ".program"


def _folder() -> Path | None:
    """The folder, unless it is switched off, cannot be made, or others could write code into it."""
    chosen = os.environ.get(VARIABLE, "")
    if chosen.lower() == "off" or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    if jax.process_count() > 1:  # whose programs belong to the whole cluster
        return None
    place = chosen or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        folder = Path(place, "numpyro_bnp").expanduser()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        found = folder.stat()
    except (OSError, RuntimeError):  # the second is for a user with no home
        return None
    if os.name != "posix":
        return folder
    is_shared = found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return None if is_shared else folder


def is_on() -> bool:
    return _folder() is not None


def read(key: str) -> Any:
    """What was written under this key, or ``None``."""
    if (folder := _folder()) is None:
        return None
    path = folder / f"{key}{_SUFFIX}"
    with suppress(OSError):
        os.utime(path)
    try:
        return pickle.loads(zlib.decompress(path.read_bytes()))  # zlib checks a checksum
    except (OSError, zlib.error):
        return None


def write(key: str, value: object) -> None:
    """Store a value in one step, so that another process sees all of it or none."""
    if (folder := _folder()) is None:
        return
    contents = zlib.compress(pickle.dumps(value), level=1)
    with suppress(OSError):
        _make_room(folder, len(contents))
        # What a killed process leaves has the same suffix, and so is removed in its turn.
        with tempfile.NamedTemporaryFile(suffix=_SUFFIX, dir=folder, delete=False) as file:
            file.write(contents)
        os.replace(file.name, folder / f"{key}{_SUFFIX}")


def _make_room(folder: Path, size: int) -> None:
    entries = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with suppress(FileNotFoundError):  # another process has removed it
            entries.append(((found := path.stat()).st_mtime_ns, found.st_size, path))
    for count, (_, own_size, path) in enumerate(sorted(entries, reverse=True), 2):
        size += own_size
        if size > _MOST_BYTES or count > _MOST_ENTRIES:
            path.unlink(missing_ok=True)
