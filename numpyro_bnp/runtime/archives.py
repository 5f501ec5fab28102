"""Files of named arrays: ``.npz`` archives that are written atomically, and hold no pickles."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

PathLike = str | os.PathLike


def flattened(groups: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Groups of named arrays as one dict, whose keys are ``<group>:<name>``."""
    return {f"{prefix}:{name}": x for prefix, named in groups.items() for name, x in named.items()}


def group(arrays: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """One of the groups that were :func:`flattened`. It is empty if there is no such key."""
    start = f"{prefix}:"
    return {key.removeprefix(start): x for key, x in arrays.items() if key.startswith(start)}


class Format(NamedTuple):
    writer: str  #: the public name of what writes such files
    version: int
    required: Collection[str]  #: the arrays that every file has

    def write(self, path: PathLike, arrays: Mapping[str, Any]) -> None:
        """Write to a temporary file and rename it, so that ``path`` is always whole."""
        path = Path(path).resolve()  # replace a symbolic link's target, not the link
        arrays = {"format": f"numpyro_bnp.{self.writer}", "version": self.version, **arrays}
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
            with open(Path(folder) / "fit", "wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, file.name)
            os.replace(file.name, path)

    def read(self, path: PathLike) -> dict[str, np.ndarray]:
        with open(path, "rb") as file:
            try:
                with np.lib.npyio.NpzFile(file) as archive:
                    if archive.zip.testzip() is not None:  # type: ignore[union-attr]
                        raise ValueError("a checksum is wrong")
                    arrays = dict(archive)
            except (zipfile.BadZipFile, ValueError, EOFError, OSError, RuntimeError) as error:
                raise ValueError(f"{path} is damaged, or is not a saved fit ({error}).") from error
        if (
            str(arrays.pop("format", None)) != f"numpyro_bnp.{self.writer}"
            or not {"version", *self.required} <= arrays.keys()
        ):
            raise ValueError(f"{path} is damaged, or is not a fit saved by {self.writer}.")
        if (version := int(arrays.pop("version"))) > self.version:
            raise ValueError(
                f"{path} has format version {version}, newer than {self.version}. Upgrade "
                "numpyro_bnp."
            )
        return arrays
