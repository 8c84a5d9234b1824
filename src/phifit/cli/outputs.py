"""Protection of existing files: the command overwrites only its own unmodified outputs.

An output carries no marker. Its SHA-256 digest is stored in the user's state directory, under a hash of its path.
"""

import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from platformdirs import user_state_path

from phifit.cli.messages import print_message
from phifit.data.atomic_write import write_atomically
from phifit.data.files.parquet_dataset import PARQUET_SUFFIXES
from phifit.data.files.text import STANDARD_INPUT


def require_writable(outputs: Sequence[Path | None], inputs: Sequence[Path], *, force: bool) -> None:
    """Raise ValueError for an output that would destroy data or fail after the work. `force` never allows an input."""
    usages = dict.fromkeys(inputs, "an input")
    for path in filter(None, outputs):
        directory = path.resolve().parent
        for other_path, usage in usages.items():
            if _is_same_file(path, other_path):
                raise ValueError(f"Cannot write {path}: that file is also {usage}. Choose another name.")
            if path.suffix.lower() in PARQUET_SUFFIXES and other_path.resolve() in path.resolve().parents:
                raise ValueError(
                    f"Cannot write {path}: it would become a part of {other_path}. Choose another directory."
                )
        if not directory.is_dir() or not os.access(directory, os.W_OK):
            raise ValueError(f"Cannot write {path}: the directory {directory} does not exist or is read-only.")
        if path.exists() and not path.is_file():
            raise ValueError(f"Cannot write {path}: it is a directory or a device.")
        if not force and path.exists() and path.stat().st_size and not _is_recorded(path):
            raise ValueError(
                f"Cannot write {path}: it exists, and phifit did not write it or it was modified since. "
                "Choose another name, or add --force to replace it."
            )
        usages[path] = "the output of another option"


def write_output(path: Path, content: bytes) -> None:
    write_atomically(path, content)
    record_output(path)


def record_output(path: Path) -> None:
    """Allow later commands to replace `path` while its content is unchanged."""
    try:
        record_path = _get_record_path(path)
        record_path.parent.mkdir(0o700, parents=True, exist_ok=True)
        record_path.write_bytes(_compute_digest(path))
    except OSError as error:
        print_message(f"Warning: Replacing {path} will need --force, because its digest cannot be stored ({error}).")


def _is_recorded(path: Path) -> bool:
    try:
        return _get_record_path(path).read_bytes() == _compute_digest(path)
    except OSError:
        return False


def _get_record_path(path: Path) -> Path:
    key = os.fsencode(os.path.normcase(path.resolve()))
    return user_state_path("phifit", appauthor=False) / "outputs" / hashlib.sha256(key).hexdigest()


def _compute_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _is_same_file(path: Path, other_path: Path) -> bool:
    if other_path == STANDARD_INPUT:
        return path.exists() and os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))
    return path.resolve() == other_path.resolve() or (
        path.exists() and other_path.exists() and path.samefile(other_path)
    )
