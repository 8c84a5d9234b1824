import errno
import os
import signal
import subprocess
import sys

import pytest

from phifit.data.atomic_write import write_atomically


def test_full_disk_preserves_existing_file_and_removes_temporary_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(path := tmp_path / "model", b"earlier")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*model"):
        write_atomically(path, b"later")
    assert [(entry.name, entry.read_bytes()) for entry in tmp_path.iterdir()] == [("model", b"earlier")]


def test_replacement_preserves_symlink_and_permissions(tmp_path):
    path = tmp_path / "model"
    link = tmp_path / "latest"
    path.touch(0o600)
    link.symlink_to(path)
    write_atomically(link, b"later")
    assert (link.is_symlink(), path.read_bytes(), path.stat().st_mode & 0o777) == (True, b"later", 0o600)


def test_directory_is_not_replaced(tmp_path):
    with pytest.raises(IsADirectoryError, match="directory or a device"):
        write_atomically(tmp_path, b"")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not deliver SIGTERM to a handler")
def test_sigterm_preserves_existing_file_and_removes_temporary_file(tmp_path):
    (tmp_path / "model").write_bytes(b"earlier")
    script = (
        "import os, signal; from phifit.data.atomic_write import write_atomically\n"
        "os.fsync = lambda descriptor: signal.raise_signal(signal.SIGTERM)\n"
        "write_atomically('model', b'later')"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGTERM
    assert [(entry.name, entry.read_bytes()) for entry in tmp_path.iterdir()] == [("model", b"earlier")]
