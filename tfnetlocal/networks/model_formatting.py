"""A local model formatted as tables, in plain text or in LaTeX."""

from collections.abc import Sequence

import numpy as np

from tfnetlocal.core.types import FloatArray
from tfnetlocal.networks.local_model import LocalModel

_SIGNIFICANT_DIGITS = 6
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)

type _TitledTable = tuple[str, list[list[str]]]
"""A title and rows. The first row and the first column are headers."""


def format_model_text(model: LocalModel) -> str:
    """The weights and each party's outputs. A random output is written `0:0.25 1:0.75`."""
    blocks = []
    for title, rows in _build_tables(model):
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
        blocks.append("\n  ".join([title, *lines]))
    return "\n\n".join(blocks)


def format_model_latex(model: LocalModel) -> str:
    """The tables of `format_model_text` as `tabular` environments, which need no package."""
    blocks = []
    for title, rows in _build_tables(model):
        column_count = len(rows[0])
        header, *body = map(_format_latex_row, rows)
        lines = [
            rf"\begin{{tabular}}{{l|{'c' * (column_count - 1)}}}",
            rf"\multicolumn{{{column_count}}}{{l}}{{{title.translate(_LATEX_ESCAPES)}}} \\",
            header + r" \hline",
            *body,
            r"\end{tabular}",
        ]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _format_latex_row(row: Sequence[str]) -> str:
    # The braces keep a name that starts with [ or * from being parsed as an option of \\.
    label = f"{{{row[0].translate(_LATEX_ESCAPES)}}}"
    return " & ".join([label, *row[1:]]) + r" \\"


def _build_tables(model: LocalModel) -> list[_TitledTable]:
    max_symbol_count = max(model.symbols)
    rows = [["symbol", *map(str, range(max_symbol_count))]]
    for source, weights in model.weights.items():
        padding = [""] * (max_symbol_count - len(weights))
        rows.append([source, *map(_format_number, weights), *padding])
    responses = [_build_response_table(model, party) for party in model.network.parties]
    return [("Weights", rows), *responses]


def _build_response_table(model: LocalModel, party: str) -> _TitledTable:
    """The party's last source indexes the columns, and its other inputs index the rows."""
    row_names = list(model.network.get_response_axes(party)[:-1])
    column_axis = max(len(model.network.sources_of(party)) - 1, 0)
    column_name = row_names.pop(column_axis)
    response = np.moveaxis(model.responses[party], column_axis, -2)
    rows = [["", *map(str, range(response.shape[-2]))]]
    for index in np.ndindex(response.shape[:-2]):
        rows.append([",".join(map(str, index)), *map(_format_distribution, response[index])])
    row_legend = f"rows: {', '.join(row_names)}; " if row_names else ""
    return f"Output of {party} ({row_legend}columns: {column_name})", rows


def _format_distribution(probabilities: FloatArray) -> str:
    support = np.flatnonzero(probabilities)
    if len(support) == 1:
        return str(support[0])
    return " ".join(f"{output}:{_format_number(probabilities[output])}" for output in support)


def _format_number(value: float) -> str:
    return f"{value:.{_SIGNIFICANT_DIGITS}g}"
