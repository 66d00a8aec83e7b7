"""Encoders of tables as the text or bytes of files."""

import io

import numpy as np
import xlsxwriter
from scipy.io import savemat


def format_table(header, table, labels="01", separator=",", format_value=str):
    rows = (
        [*(labels[index] for index in indices), format_value(table[indices])]
        for indices in np.ndindex(table.shape)
    )
    return "\n".join([header, *(separator.join(row) for row in rows)]) + "\n"


def format_log(header, counts, labels="01"):
    lines = [header]
    for indices, count in np.ndenumerate(counts):
        lines += [",".join(labels[index] for index in indices)] * count
    return "\n".join(lines) + "\n"


def format_column(values, format_value=str):
    return "\n".join(map(format_value, np.ravel(values)))


def encode_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def encode_variables(suffix, **variables):
    buffer = io.BytesIO()
    if suffix == ".npz":
        np.savez(buffer, **variables)
    else:
        savemat(buffer, variables)
    return buffer.getvalue()


def encode_xlsx(rows, outlying_cell=None):
    """A workbook in which text that starts with # is a formula's error."""
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        sheet = workbook.add_worksheet("Data")
        for row_index, row in enumerate(rows):
            for column_index, cell in enumerate(row):
                if str(cell).startswith("#"):
                    sheet.write_formula(row_index, column_index, "=NA()", None, cell)
                else:
                    sheet.write(row_index, column_index, cell)
        if outlying_cell:
            workbook.add_worksheet("Scratch").write_row("A1", ["note"])
            workbook.get_worksheet_by_name("Scratch").write(outlying_cell, "outlier")
    return buffer.getvalue()
