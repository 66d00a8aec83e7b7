"""Looking up a search method by name, and applying its options."""

from dataclasses import replace

from tfnetlocal.core.errors import InputError, require_choice
from tfnetlocal.search.local.local_method import LocalMethod
from tfnetlocal.search.local.monte_carlo import MonteCarlo
from tfnetlocal.search.local.neural import Perceptron
from tfnetlocal.search.local.tables import Tables
from tfnetlocal.search.method import AnyMethod, Method

_METHODS = {cls.name: cls for cls in (Tables, Perceptron, MonteCarlo)}


def resolve_method(
    method: str | AnyMethod, symbols: int | None = None, perceptron: Perceptron | None = None
) -> AnyMethod:
    """`method`, or the method of that name, with `symbols` and `perceptron` applied."""
    if not isinstance(method, Method):
        require_choice("method", method, _METHODS)
        method = _METHODS[method]()
    if perceptron is not None:
        if not isinstance(perceptron, Perceptron):
            raise InputError(f"perceptron must be a Perceptron, but is {perceptron!r}.")
        if not isinstance(method, Perceptron):
            raise InputError(
                "Depth, width and activation need the method mlp or monte-carlo, "
                f"but method is {method.name}."
            )
        method = replace(method, **vars(perceptron))
    if symbols is not None:
        if not isinstance(method, LocalMethod):
            raise InputError(f"The method {method.name} takes no symbols, but symbols={symbols}.")
        method = method.replace_symbols(symbols)
    return method


def resolve_local_method(
    method: str | AnyMethod, symbols: int | None = None, perceptron: Perceptron | None = None
) -> LocalMethod:
    """Like `resolve_method`, but raises an `InputError` unless the method finds local models."""
    resolved_method = resolve_method(method, symbols, perceptron)
    if not isinstance(resolved_method, LocalMethod):
        raise InputError(f"The method must give local models, but is {resolved_method!r}.")
    return resolved_method
