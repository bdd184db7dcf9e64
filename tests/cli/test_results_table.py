"""The CSV that `midspan extract` writes, as spreadsheets read it."""

import csv
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from midspan.cli.results_table import Row, as_csv, as_jsonl


def table(content, delimiter=","):
    assert content.startswith(b"\xef\xbb\xbf")
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""), delimiter=delimiter))


@pytest.mark.parametrize(
    ("written", "cell"),
    [
        ('"Müller, \\"M\\"\\n- one"', 'Müller, "M"\n- one'),
        ('"2027-01-31"', "2027-01-31"),
        ('"42"', "42"),
        ('"100,-"', "'100,-"),
        ('"007"', "'007"),
        ('"1E5"', "'1E5"),
        ('"3-4"', "'3-4"),
        ('"4111111111111111"', "'4111111111111111"),
        ('"+41 44"', "'+41 44"),
        ('" =A1"', "' =A1"),
        ("-12.50", "-12.50"),
        ("12345678901234567890", "'12345678901234567890"),
        ("true", "TRUE"),
        ("null", ""),
        ('["ü", 0.10]', '["ü", 0.10]'),
    ],
)
def test_a_value_is_kept_from_being_run_or_converted(written, cell):
    assert table(as_csv([Row("a", f'{{"x": {written}}}')], ["x"], ",")) == [
        ["file", "x", "notes", "error"],
        ["a", cell, "", ""],
    ]


def test_a_semicolon_brings_decimal_commas_and_the_schemas_names_win():
    rows = [Row("a", '{"error": 1.5, "more": "b"}')]
    wanted = [["file", "error", "more", "notes", "midspan_error"], ["a", "1,5", "b", "", ""]]
    assert table(as_csv(rows, ["error"], ";"), ";") == wanted


def test_a_value_too_long_for_a_cell_is_an_error_and_is_whole_in_jsonl():
    values = {"x": "😀" * 16_384, "y": "a" * 32_767}
    assert json.loads(as_jsonl([Row("a", json.dumps(values))]))["values"] == values
    _, row = table(as_csv([Row("a", json.dumps(values))], ["x", "y"], ","))
    assert row[1:3] == ["", values["y"]] and row[-1].endswith(": x")


TEXTS = st.text("=+-@,;\"'\r\n\t a1", max_size=8)


@given(TEXTS, TEXTS, TEXTS, st.sampled_from(",;"), st.sampled_from(",;"))
def test_no_cell_is_a_formula_whichever_delimiter_the_reader_expects(file, name, value, written, expected):
    content = as_csv([Row(file, json.dumps({name: value}), [value], value)], [name], written)
    cells = [cell for row in table(content, expected) for cell in row]
    assert not [cell for cell in cells if re.match(r"[=@]|[+-]\w", cell)]
    if written == expected:
        assert cells[4 + 1].replace("'", "") == value.replace("'", "")
