"""A thread-safe temporary file. It is anonymous, so the operating system deletes it when it is closed."""

import shutil
import tempfile
import threading
import weakref


def get_free_disk_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


class SharedTemporaryFile:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by the finalizer
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def write(self, offset: int, content: bytes | memoryview) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.write(content)

    def read(self, offset: int, buffer: bytearray | memoryview) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(buffer)
