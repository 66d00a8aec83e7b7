"""Error cells and outlying cells in workbooks."""

import io
import struct
import zipfile

import pytest

import tfnetlocal as nl
from tfnetlocal.io.context_data import read_contexts, read_dataset

from .encoders import encode_xlsx

LOG = [["a", "b", "c"], [0, 0, 0], [1, 1, 1], [1, 1, 1]]
ODS_NAMESPACES = (
    'xmlns:office="urn:oasis:names:tc:opendocument:xmlns:office:1.0" '
    'xmlns:table="urn:oasis:names:tc:opendocument:xmlns:table:1.0" '
    'xmlns:text="urn:oasis:names:tc:opendocument:xmlns:text:1.0" '
    'xmlns:calcext="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"'
)


def encode_ods(extra_rows):
    """`LOG` followed by the XML in `extra_rows`."""
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = (f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>" for row in LOG)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {ODS_NAMESPACES}><office:body><office:spreadsheet>"
            f'<table:table table:name="Data">{"".join(rows)}{extra_rows}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return buffer.getvalue()


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#REF!", "#NAME?"])
@pytest.mark.parametrize(
    ("read_file", "rows"),
    [
        (nl.read_behavior, LOG),
        (nl.read_behavior, [["a", "b", "c", "count"], [0, 0, 0, 5], [1, 1, 1, 7], [0, 1, 1, 2]]),
        (nl.read_behavior, [[0.25, 0.25], [0.25, 0], [0, 0], [0, 0.25]]),
        (read_contexts, [["first", "second", "pp", "pm", "mp", "mm"], *[[0, 1, 4, 3, 2, 1]] * 3]),
        (read_dataset, [["u", "v", "label"], *[[0.5, 0.25, 1]] * 3]),
    ],
)
def test_a_row_of_error_cells_is_rejected(write_file, read_file, rows, error):
    path = write_file(encode_xlsx([*rows, [error] * len(rows[0])]), "book.xlsx")
    with pytest.raises(nl.InputError, match="line 5") as error_info:
        read_file(path)
    assert error in str(error_info.value)


def test_an_error_in_an_unused_column_is_ignored(write_file):
    rows = [[*LOG[0], "time"], *([*row, "#N/A"] for row in LOG[1:])]
    assert nl.read_behavior(write_file(encode_xlsx(rows), "book.xlsx")).counts.sum() == 3


@pytest.mark.parametrize("value", ['"string" office:string-value=""', '"float" office:value="0"'])
def test_an_ods_error_is_neither_empty_nor_zero(write_file, value):
    assert nl.read_behavior(write_file(encode_ods(""), "book.ods")).counts.sum() == 3
    row = (
        '<table:table-row><table:table-cell table:number-columns-repeated="3" '
        f'office:value-type={value} calcext:value-type="error"><text:p>#N/A</text:p>'
        "</table:table-cell></table:table-row>"
    )
    with pytest.raises(nl.InputError, match=r"line 5: a must be a label, but is '#N/A'"):
        nl.read_behavior(write_file(encode_ods(row), "book.ods"))


def test_an_xls_error_record_is_rejected(write_file):
    record = struct.pack("<5H2B", 0x0205, 8, 11, 27, 15, 0x2A, 1)
    with pytest.raises(nl.InputError, match=r"cell AB12 .* error"):
        nl.read_behavior(write_file(record, "book.xls"))


def test_an_outlying_cell_is_reported_unless_another_sheet_is_selected(write_file):
    path = write_file(encode_xlsx(LOG, outlying_cell="AB200000"), "book.xlsx")
    with pytest.raises(nl.InputError, match=r"sheet Scratch .* AB200000"):
        nl.read_behavior(path)
    assert nl.read_behavior(f"{path}:Data").counts.sum() == 3
    assert nl.read_behavior(write_file(encode_xlsx(LOG, "Z900"), "near.xlsx")).counts.sum() == 3


def test_an_outlying_ods_cell_is_reported_and_empty_padding_is_not(write_file):
    padding = (
        '<table:table-row table:number-rows-repeated="199995">'
        '<table:table-cell table:number-columns-repeated="1024"/></table:table-row>'
    )
    outlying_row = (
        '<table:table-row><table:table-cell table:number-columns-repeated="27"/>'
        '<table:table-cell office:value-type="float" office:value="1"/></table:table-row>'
    )
    assert nl.read_behavior(write_file(encode_ods(padding), "book.ods")).counts.sum() == 3
    with pytest.raises(nl.InputError, match="AB200000"):
        nl.read_behavior(write_file(encode_ods(padding + outlying_row), "book.ods"))
