import io
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from phifit.cli import main


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def table(self):
        assert self.status == 0, self.err
        return pd.read_csv(io.StringIO(self.out))

    @property
    def error_line(self):
        """The single error line of a failed command."""
        info_prefixes = "Skipped", "Found no header", "Streaming", "Decoded"
        (line,) = [line for line in self.err.splitlines() if not line.startswith(info_prefixes)]
        assert self.status != 0 and line.startswith("Error: ")
        return line


@pytest.fixture
def phifit(tmp_path, tmp_path_factory, monkeypatch, capfd):
    """Return a function that runs the command in a temporary directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    return lambda command: CommandResult(main(command.split()), *capfd.readouterr())


@pytest.fixture
def houses(tmp_path, rng):
    area = rng.uniform(40, 200, 150).round(1)
    town = rng.choice(["Ayr", "Bath", "Cork"], 150)
    price = 1000 + 0.05 * area**2 + 300 * (town == "Bath") + rng.normal(0, 20, 150)
    frame = pd.DataFrame({"id": np.arange(150), "area": area, "town": town, "price": price.round(2)})
    frame.to_csv(tmp_path / "houses.csv", index=False)
    return frame


@pytest.fixture
def sales(tmp_path, rng):
    months = np.arange(72)
    values = 100 + months + 20 * np.cos(months * np.pi / 6) + rng.normal(0, 0.5, 72)
    frame = pd.DataFrame({"month": pd.date_range("2018-01", periods=72, freq="MS"), "sales": values.round(2)})
    frame.to_csv(tmp_path / "sales.csv", index=False)
    return frame
