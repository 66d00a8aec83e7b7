"""Exception classes, and shared validation of arguments."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from numbers import Integral
from typing import Any


class _PicklableError(BaseException):
    """Pickles with its attributes, whatever the parameters of a subclass's `__init__`.

    By default, unpickling calls `__init__(*args)`, which fails or alters the message.
    """

    def __reduce__(self) -> tuple[object, ...]:
        return _restore_error, (type(self), self.args), vars(self)


def _restore_error(error_class: type[BaseException], args: tuple[object, ...]) -> BaseException:
    return error_class.__new__(error_class, *args)


class InputError(_PicklableError, ValueError):
    """The caller's input is invalid. The message names the cause; the CLI exits 2."""


class RunError(_PicklableError, RuntimeError):
    """Valid work could not be finished. The message says why; the CLI exits 1."""


class Interrupted(_PicklableError, KeyboardInterrupt):
    """A `KeyboardInterrupt` during long work, whose `result` holds the partial result."""

    def __init__(self, result: Any) -> None:
        super().__init__("The partial result is this exception's `result`.")
        self.result = result


@contextmanager
def add_error_context(location: object) -> Iterator[None]:
    """Prefix the message of any `InputError` in the block with `location`, such as a file name."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def require_choice(parameter_name: str, value: object, choices: Collection[str]) -> None:
    """Raise `InputError` unless `value` is in `choices`; the message suggests the closest one."""
    if isinstance(value, str) and value in choices:
        return
    close_matches = get_close_matches(str(value), choices, n=1)
    hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    raise InputError(f"Unknown {parameter_name} {value!r}: choose from {', '.join(choices)}.{hint}")


def require_integer(
    parameter_name: str, value: object, min_value: int, max_value: int | None = None
) -> int:
    """Return `value` as an int. Raise `InputError` unless it is an integer in the closed range."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if min_value <= number and (max_value is None or number <= max_value):
            return number
    range_text = (
        f"of at least {min_value}" if max_value is None else f"from {min_value} to {max_value:,}"
    )
    raise InputError(f"{parameter_name} must be a whole number {range_text}, but is {value!r}.")
