"""The number of symbols of each source, and the memory limit on a model."""

import math
from functools import lru_cache

from tfnetlocal.core.errors import InputError, require_integer
from tfnetlocal.networks.contraction import SymbolCounts, build_contraction, get_factor_shapes
from tfnetlocal.networks.network import Network

MAX_RESTART_BYTES = 4 << 30
# In units of `estimate_step_cost`. The triangle with 4 outputs and 24 symbols costs about 36,000.
STEP_COST_BUDGET = 120_000
_MAX_SYMBOLS = 1 << 16
_MAX_SINGLE_SOURCE_SYMBOLS = 512


def validate_symbols(symbols: int | SymbolCounts | None) -> int | SymbolCounts | None:
    if symbols is None:
        return None
    if isinstance(symbols, tuple | list):
        return tuple(require_integer("symbols", count, 1, _MAX_SYMBOLS) for count in symbols)
    return require_integer("symbols", symbols, 1, _MAX_SYMBOLS)


def broadcast_symbols(network: Network, symbols: int | SymbolCounts) -> SymbolCounts:
    """One count for each source."""
    counts = (symbols,) * len(network.sources) if isinstance(symbols, int) else symbols
    if len(counts) != len(network.sources):
        raise InputError(
            f"symbols must be one number, or one for each of {list(network.sources)}, "
            f"but is {symbols}."
        )
    return counts


def estimate_step_cost(network: Network, symbols: SymbolCounts) -> float:
    """The cost of a gradient step. A multiplication costs far less than a memory access."""
    einsum = build_contraction(network, symbols)
    return einsum.multiplication_count / 20 + einsum.entry_count


def estimate_restart_bytes(network: Network, symbols: SymbolCounts) -> int:
    """The memory of one restart: the contraction with its gradients, and the Jacobian."""
    sizes = dict(zip(network.sources, symbols, strict=True))
    grid_sizes = [math.prod(sizes[s] for s in network.sources_of(p)) for p in network.parties]
    parameter_count = count_parameters(network, symbols)
    jacobian_size = network.size * (sum(grid_sizes) + max(grid_sizes) + sum(symbols))
    return 8 * (
        2 * build_contraction(network, symbols).entry_count + 8 * parameter_count + jacobian_size
    )


def count_parameters(network: Network, symbols: SymbolCounts) -> int:
    """The number of entries in all the factors of a local model."""
    return sum(map(math.prod, get_factor_shapes(network, symbols)))


def require_memory(network: Network, symbols: SymbolCounts, extra_bytes: int = 0) -> SymbolCounts:
    """Return `symbols`, or raise an `InputError` if a restart exceeds `MAX_RESTART_BYTES`."""
    byte_count = estimate_restart_bytes(network, symbols) + extra_bytes
    if byte_count > MAX_RESTART_BYTES:
        raise InputError(
            f"The network is too large for memory: with {max(symbols)} symbols per source, a model "
            f"needs {byte_count / 2**30:,.1f} GiB, and the limit is {MAX_RESTART_BYTES >> 30} GiB."
        )
    return symbols


def require_layer_memory(
    network: Network, symbols: SymbolCounts, unit_count: int = 0, batch_size: int = 0
) -> SymbolCounts:
    """Like `require_memory`, for neural responses with `unit_count` hidden units."""
    response_shapes = get_factor_shapes(network, symbols)[len(symbols) :]
    row_count = sum(math.prod(shape[:-1]) for shape in response_shapes)
    row_count += batch_size * sum(
        math.prod(network.get_classical_axes(party).values()) for party in network.parties
    )
    extra_bytes = 12 * row_count * unit_count + 4 * batch_size * network.size
    return require_memory(network, symbols, extra_bytes)


def _count_sufficient_symbols(network: Network, source: str) -> int:
    """An upper bound on the symbols that any local distribution needs from `source`.

    Carathéodory's theorem gives the size of the table. If all but one of the source's parties
    have no other source, a symbol need only identify their deterministic strategies.
    """
    strategy_counts = []
    for party in network.sources[source]:
        *context_shape, output_count = network.get_classical_axes(party).values()
        if len(network.sources_of(party)) == 1:
            strategy_counts.append(output_count ** min(math.prod(context_shape), 32))
        else:
            strategy_counts.append(network.size)
    return min(network.size, math.prod(sorted(strategy_counts)[:-1]))


@lru_cache(maxsize=256)
def choose_symbols(network: Network, scale: float = 1) -> SymbolCounts:
    """More symbols than needed where that is cheap, since extra ones remove local minima."""
    preferred_counts = [
        max(8, 3 * _count_sufficient_symbols(network, source) // 2) for source in network.sources
    ]
    if len(network.sources) == 1:
        max_count = round(scale * _MAX_SINGLE_SOURCE_SYMBOLS)
    else:
        max_count = round(scale * min(max(24, 6 * max(network.outputs.values())), 36))
    while True:
        symbols = tuple(min(round(scale * count), max_count) for count in preferred_counts)
        # Do not reduce `max_count` below 4 to meet the time budget: smaller models fit too poorly.
        fits_time = (
            max_count <= 4 or estimate_step_cost(network, symbols) <= STEP_COST_BUDGET * scale**2
        )
        fits_memory = estimate_restart_bytes(network, symbols) <= MAX_RESTART_BYTES // 8
        if max_count <= 2 or (fits_time and fits_memory):
            return require_memory(network, symbols)
        max_count = max(symbols) - max(1, max(symbols) // 12)


def choose_bins(network: Network, max_count: int) -> SymbolCounts:
    """Up to `max_count` bins per source, with at most about `max_count`² cells per response."""
    max_source_count = max(len(network.sources_of(party)) for party in network.parties)
    count = max(2, min(max_count, round(max_count ** (2 / max_source_count))))
    while True:
        symbols = broadcast_symbols(network, count)
        if count <= 2 or estimate_restart_bytes(network, symbols) <= MAX_RESTART_BYTES // 2:
            return symbols
        count = 3 * count // 4
