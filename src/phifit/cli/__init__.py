"""The `phifit` command."""

from collections.abc import Sequence

from typer import TyperException

from phifit.cli.commands import app
from phifit.cli.messages import print_message, redirect_library_messages


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A usage or input error is one line on standard error."""
    with redirect_library_messages():
        try:
            return int(app(arguments, prog_name="phifit", standalone_mode=False) or 0)
        except TyperException as error:
            return _report_error(error.format_message(), error.exit_code)
        except OSError as error:
            return _report_error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        except (ValueError, TypeError, ImportError) as error:
            return _report_error(str(error))
        except MemoryError:
            return _report_error("There is not enough memory.")


def _report_error(message: str, status: int = 1) -> int:
    print_message(f"Error: {message}")
    return status
