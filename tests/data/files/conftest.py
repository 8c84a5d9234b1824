import pytest

from phifit.data.files.read_options import ReadOptions
from phifit.data.files.table import FileTable


@pytest.fixture
def read_table(tmp_path):
    def read(content, name="data.csv", **read_options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return FileTable(tmp_path / name, ReadOptions(**read_options))

    return read
