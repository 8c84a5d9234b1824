"""Cache directories for compiled code. Their contents are executed, so other users must not have write access."""

import hashlib
import logging
import os
import stat
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

_USER_ID = os.geteuid() if os.name == "posix" else None  # on Windows, `mkdir` sets a private ACL


def open_cache_directory(name: str, key: bytes = b"") -> Path | None:
    """Create this user's directory for `name` and `key`. Log a warning and return None if it cannot be private."""
    digest = hashlib.sha256(repr(_USER_ID).encode() + key).hexdigest()[:16]
    directory = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path("phifit")) / f"{name}-{digest}"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        require_private(directory.lstat(), stat.S_IWGRP | stat.S_IWOTH)
    except OSError as error:
        log_once(
            f"phifit cannot cache compiled code in {directory}: {error}. "
            "Set NUMBA_CACHE_DIR to a directory that only you can write to."
        )
        return None
    return directory


def require_private(status: os.stat_result, forbidden_mode: int = 0) -> None:
    """Raise PermissionError if the file has another owner, or any bit of `forbidden_mode`."""
    if _USER_ID is not None and (status.st_uid != _USER_ID or status.st_mode & forbidden_mode):
        raise PermissionError(f"it has owner {status.st_uid} and mode {stat.filemode(status.st_mode)}")


@cache
def log_once(message: str) -> None:
    logging.getLogger("phifit").warning(message)
