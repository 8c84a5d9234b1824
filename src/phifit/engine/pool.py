"""An object pool that makes compiled programs, which are not thread-safe, callable from several threads."""

from collections.abc import Callable


class ProgramPool[**Arguments, Output]:
    """Calls an idle program, or a new one from `create_program` if all are in use.

    A program that raises is discarded, because its state is undefined.
    """

    def __init__(self, create_program: Callable[[], Callable[Arguments, Output]]) -> None:
        self._create_program = create_program
        self._idle: list[Callable[Arguments, Output]] = []

    def run(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Output:
        try:
            program = self._idle.pop()
        except IndexError:
            program = self._create_program()
        output = program(*args, **kwargs)
        self._idle.append(program)
        return output
