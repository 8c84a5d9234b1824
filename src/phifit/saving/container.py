"""The safetensors container of a model file, with its format version, checksum and size limits."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from phifit.graph.node import Array
from phifit.version import __version__

FORMAT_NAME = "phifit model"
FORMAT_VERSION = 2
MAX_FILE_SIZE = 1 << 32  # bytes


def encode_container(entries: Sequence[Any], tensors: dict[str, Array]) -> bytes:
    """Return the contents of a file in the current format version."""
    size = sum(tensor.nbytes for tensor in tensors.values())
    if size > MAX_FILE_SIZE:
        raise ValueError(f"The model takes {size:,} bytes, and the limit of a model file is {MAX_FILE_SIZE:,}.")
    entries_json = json.dumps(entries, separators=(",", ":"), allow_nan=False)
    metadata = {
        "format": FORMAT_NAME,
        "version": str(FORMAT_VERSION),
        "release": __version__,
        "objects": entries_json,
        "sha256": _compute_checksum(entries_json, tensors),
    }
    try:
        return safetensors.numpy.save(tensors, metadata)
    except SafetensorError as error:
        raise ValueError(
            f"The model cannot be saved ({error}): its labels, text and graphs take {len(entries_json):,} bytes, and "
            "the limit of a model file's header is 100 MB. Shorten the labels, or remove attributes that you added."
        ) from None


def read_container(path: str | os.PathLike[str]) -> tuple[int, str, dict[str, Array]]:
    """Return the format version, the entries as JSON text and the tensors, after verifying the checksum."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file {path}.")
    size = Path(path).stat().st_size
    if size > MAX_FILE_SIZE:
        raise ValueError(f"{path} has {size:,} bytes, and the limit of a model file is {MAX_FILE_SIZE:,}.")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = _parse_version(metadata, path)
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (SafetensorError, TypeError) as error:  # NumPy raises TypeError for a dtype that it lacks
        raise ValueError(f"{path} is not a phifit model file, or is truncated or corrupt ({error}).") from None
    entries_json = metadata.get("objects", "")
    if metadata.get("sha256") != _compute_checksum(entries_json, tensors):
        raise ValueError(f"{path} is corrupt: its contents do not match its checksum.")
    return version, entries_json, tensors


def _parse_version(metadata: Mapping[str, str], path: object) -> int:
    version = metadata.get("version", "")
    if metadata.get("format") != FORMAT_NAME or not version.isdecimal() or not int(version):
        raise ValueError(f"{path} is a safetensors file, but not a phifit model.")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, from phifit {metadata.get('release')!r}, "
            f"and this release reads up to version {FORMAT_VERSION}. Upgrade phifit."
        )
    return int(version)


def _compute_checksum(entries_json: str, tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(entries_json.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype.name} {list(tensor.shape)}".encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()
