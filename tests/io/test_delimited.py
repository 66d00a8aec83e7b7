import csv
import doctest
import io
from fractions import Fraction

import numpy as np
import pytest

from tfnetlocal.core.errors import InputError
from tfnetlocal.io.formats import cells, delimited, text
from tfnetlocal.io.formats.cells import CELL_COLUMN
from tfnetlocal.io.formats.delimited import encode_csv, read_table


@pytest.fixture
def parse_content(write_file):
    return lambda content: read_table(write_file(content), {"run", "u", "v"}.__contains__)


@pytest.mark.parametrize("module", [cells, delimited])
def test_docstring_examples(module):
    failure_count, example_count = doctest.testmod(module)
    assert example_count and not failure_count


@pytest.mark.parametrize(
    ("content", "expected_line_numbers"),
    [
        ("u,v\n1,0.5\n2,-0.25", [2, 3]),
        ("\ufeffRun 7;;\r\n;;\r\nU ;V\r\n1;0,5\r\n;\r\n2;-0,25\r\n;;\r\n", [4, 6]),
        ("sep=;\ru;v\r1;0,5\r2;−0,25\r", [3, 4]),
        ("u\tv\n1\t5e-1\n   \n2\t-1/4\n", [2, 4]),
        ('  u   v\n  1   0,5\n# u, "v\n  2 \t -0,25  \n', [2, 4]),
        ("# made by savetxt\n# u v\n1.0 0.5\n2.0 -0.25\n", [3, 4]),
        ('"u", "v" \n"1", "0,5" \n"2", "-25 %" \n', [2, 3]),
        (",v,u,\n0,0.5,1,\n1,-0.25,2,\n", [2, 3]),
        ('"u" "v"\n"1" 1 0.5\n"2" 2 -0.25\n', [2, 3]),
        ('u,note,v\n1,"two\nlines",0.5\n2,,-0.25\n', [2, 4]),
        ("Lauf März\nu|v|Größe\n1|0.5|groß\n2|-0.25|\n".encode("cp1252"), [3, 4]),
        ("```csv\nu,v\n1,0.5\n2,-0.25\n```\n", [3, 4]),
        ("# detail\n" * 500 + "u,v\n1,0.5\n2,-0.25\n", [502, 503]),
    ],
    ids=lambda value: ascii(value)[:30],
)
@pytest.mark.parametrize("block_size", [3, 1 << 20])
def test_every_dialect_gives_the_same_values_and_line_numbers(
    parse_content, monkeypatch, content, expected_line_numbers, block_size
):
    monkeypatch.setattr(delimited, "_BLOCK_SIZE", block_size)
    values, line_numbers = parse_content(content).read_floats(["u", "v"])
    assert values.tolist() == [[1, 0.5], [2, -0.25]]
    assert line_numbers.tolist() == expected_line_numbers
    assert parse_content(content).read_rows().parse_fractions("v") == [
        Fraction(1, 2),
        Fraction(-1, 4),
    ]


@pytest.mark.parametrize(
    "content",
    [
        "0.5\n0\n0.25\n0.25\n",
        "0,5\n0\n0,25\n0,25\n",
        "0,5 0 0,25 0,25",
        "0,5;0;0,25;0,25;\n",
        "Run 3, Monday\n0.5, 0, 0.25, 0.25,\n",
        '"0,5","0","0,25","0,25"\n',
        "50 %\n0 %\n25 %\n25 %\n",
        "% MATLAB\n   5.0e-01   0.0e+00\n   2.5e-01   2.5e-01\n",
    ],
)
def test_a_headerless_list_is_read_in_row_major_order(parse_content, content):
    assert parse_content(content).read_cells().parse_floats([CELL_COLUMN]).ravel().tolist() == [
        0.5,
        0,
        0.25,
        0.25,
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('u,v\n0,"1,234"\n1,12\n', [1234, 12]),
        ("u;v\n0;1.234\n1;1.234.567\n", [1234, 1234567]),
        ("u;v\n0;1\xa0234\n1;1'000\n", [1234, 1000]),
        ("u,v\n0,5.000\n1,1e3\n", [5, 1000]),
        ("u;v\n0;5,000\n1;0,000\n", [5, 0]),
        ("u,v\n0,9007199254740993\n1,0\n", [2**53 + 1, 0]),
    ],
)
def test_counts_are_parsed_with_thousands_or_decimal_separators(parse_content, content, expected):
    assert parse_content(content).read_rows().parse_counts("v") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("u;v\n0;5\n1;1.000\n", "line 3: v .* thousands or decimals"),
        ("u,v\n0,1\n\n1,2.5\n", "line 4: v must be a whole number"),
        ("v,u\n1,0\n#N/A,1\n", "line 3: v .* '#N/A'"),
        ("u,v\n0,1\n1,1,234\n", "line 3: .* at most the header's 2 cells"),
        ("u,v\n0,1\n1\n", "line 3: v .* empty"),
        ("u,v,V\n0,1,2\n", "one column 'v', but has 2"),
        ('u,v\n0,1\n1,"2\n3,4\n', "line 3.*quotation mark"),
        ("u,v\n", "rows of data"),
        ("\n \n", "is empty"),
        (b"PK\x03\x04\x00\x00", "binary data"),
        ("u,v," + ",".join(f"c{index}" for index in range(1100)), "1,024 columns"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_errors_name_the_cause_and_line(parse_content, content, message):
    with pytest.raises(InputError, match=message):
        parse_content(content).read_rows().parse_counts("v")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("ascii_row_count", [0, 20_000])
@pytest.mark.parametrize("label", ["été–à", "€", "22.5°", "½¼"])
def test_every_excel_encoding_decodes_to_the_same_text(
    parse_content, encoding, ascii_row_count, label
):
    byte_order_mark = "\ufeff" if "16" in encoding else ""
    content = byte_order_mark + "run\tv\r\n" + "x\t1\r\n" * ascii_row_count + f"{label}\t–1\r\n"
    rows = parse_content(content.encode(encoding)).read_rows()
    assert len(rows) == ascii_row_count + 1
    assert (rows.get_cells("run")[-1], rows.parse_fractions("v")[-1]) == (label, -1)


def test_an_unknown_encoding_is_rejected(parse_content):
    with pytest.raises(InputError, match="UTF-8, UTF-16 or cp1252"):
        parse_content("run,v\n、,1\n".encode("shift_jis"))


@pytest.mark.parametrize("first_cell", ["########", "#12", "#N/A"])
@pytest.mark.parametrize("separator", [",", "\t", " "])
def test_a_cell_that_starts_with_a_hash_is_not_a_comment(parse_content, first_cell, separator):
    content = f"time,u,v\n1,0,0\n{first_cell},1,1\n# 2,5,5\n#a remark\n########\n3,2,2\n"
    assert parse_content(content.replace(",", separator)).read_rows().parse_counts("v") == [0, 1, 2]


def test_distinct_row_counts_over_many_blocks_match_numpy(parse_content, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_SIZE", 500)
    trials = np.random.default_rng(0).integers(5, size=(2000, 2))
    rows, counts = parse_content(encode_csv(["u", "v"], trials.tolist())).count_distinct_rows(
        ["u", "v"]
    )
    pairs, first_indices, expected = np.unique(
        trials, axis=0, return_index=True, return_counts=True
    )
    order = np.argsort(first_indices)
    assert rows.parse_floats(["u", "v"]).tolist() == pairs[order].tolist()
    assert counts.tolist() == expected[order].tolist()
    assert rows.line_numbers.tolist() == (first_indices[order] + 2).tolist()


def test_size_limits_are_enforced(parse_content, monkeypatch):
    content = "u,v\n" + "".join(f"{index},0\n" for index in range(50))
    with pytest.raises(InputError, match="49 rows"):
        parse_content(content).read_rows(max_rows=49)
    with pytest.raises(InputError, match="49 different rows"):
        parse_content(content).count_distinct_rows(["u"], 49)
    with pytest.raises(InputError, match="49 entries"):
        parse_content("1," * 50).read_cells(49)
    monkeypatch.setattr(text, "MAX_LINE_LENGTH", 50)
    with pytest.raises(InputError, match="50 characters a line"):
        parse_content("1," * 50)
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 50)
    with pytest.raises(InputError, match="too large"):
        parse_content(content)


def test_written_formulas_are_escaped():
    raw_cells = ["=1+1", " @SUM(A1)", "+cmd", "-2+3", "\t=1", "x\r=1", "-1", 'é, "q"']
    content = encode_csv(["=name"], [[cell] for cell in raw_cells]).decode()
    assert [cell for (cell,) in csv.reader(io.StringIO(content, newline=""))] == [
        "'=name",
        *("'" + cell for cell in raw_cells[:5]),
        *raw_cells[5:],
    ]
