from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfgen.data.formats.delimited import decimal_mark, read_number
from hfgen.diffusionpde.solving import read_sensors
from hfgen.errors import UserError
from support.data import put

CLEAN = "field,row,col,value\nu,1,2,0.25\na,0,11,1200.5\nu,7,0,-0.003\n"
EXPECTED = {"a": ([[0, 11, 1, 1]], [1200.5], [0.1]), "u": ([[1, 2, 1, 1], [7, 0, 1, 1]], [0.25, -0.003], [0.1, 0.1])}


def read(content, noise=0.1):
    observations = read_sensors(put("sensors.csv", content), ["a", "u"], (8, 12), noise)
    return {
        seen.field: (seen.operator.boxes.tolist(), seen.values.tolist(), seen.noise.tolist()) for seen in observations
    }


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t"),
        CLEAN.upper().replace("COL", " Column ").replace("\n", "\n\n,,,\n"),
        "sep=;\nWell readings\nvalue;Field;note;col;row\n2,5E-01;u;new;2,0;1\n1.200,5;a;;11;0\n−0,003; u ;;0;7\n",
        'field,row,col,value\nu,1.0,2.0,"0,25"\na,0,11,"1 200,5"\nu,7,0,"-0,003"',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(content):
    assert read(content) == EXPECTED


def test_blocks_and_noise_of_their_own():
    table = "field,row,col,value,noise,height,width\nu,4,4,0.5,,4,8\nu,0,0,1,0.02,,\na,0,0,3,,,\n"
    assert read(table, {"U": 0.3, "a": 1}) == {
        "a": ([[0, 0, 1, 1]], [3], [1]),
        "u": ([[4, 4, 4, 8], [0, 0, 1, 1]], [0.5, 1], [0.3, 0.02]),
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("p,1,2,3", "line 5: the model has no field 'p'.* It has a, u"),
        ("u,8,0,1", "line 5: the sensor at row 8, col 0 is off the model's grid, whose rows run from 0 to 7"),
        ("u,0,-1,1", "line 5: .* off the model's grid"),
        ("u,0.5,1,1", "line 5: row is 0.5"),
        ("u,1,1,", "line 5, column value: it is empty"),
        ("u,1,1,NaN", "line 5, column value: 'NaN' is not a number"),
        ("u,1,1,1e999", "line 5: value is inf"),
        ("u,1,1,0,5", "line 5 has more cells than the header"),
        ('u,1,1,"0,5"\nu,1,1,"1,234"', "line 6, column value: 1,234 may be a fraction or thousands"),
    ],
)
def test_a_bad_line_is_named(line, message):
    with pytest.raises(UserError, match=message):
        read(f"{CLEAN}{line}\n")


def test_a_table_that_cannot_serve_is_refused():
    for content, noise, message in [
        ("field,x,y,value\nu,1,1,1\n", 1, "no header line with the columns field, row, col, value"),
        ("field,row,col,value,Value\nu,1,1,1,2\n", 1, "two columns called value"),
        ("field,row,col,value\n", 1, "lists no sensors"),
        (CLEAN, None, "line 2: the sensor of u needs its noise"),
        (CLEAN, {"u": 1}, "line 3: the sensor of a needs its noise"),
    ]:
        with pytest.raises(UserError, match=message):
            read(content, noise)
    with pytest.raises(UserError, match="No such file"):
        read_sensors(Path("missing.csv"), ["u"], (8, 8), 1)


@given(st.floats(-1e12, 1e12), st.sampled_from(["", ".3f", ",.3f", ".2e", ",.0f"]), st.booleans())
def test_numbers_survive_any_notation(number, style, continental):
    cells = [format(number, style), "0.5", "1,000.5"]
    expected = float(cells[0].replace(",", ""))
    cells = [cell.translate(str.maketrans(",.", ".,")) for cell in cells] if continental else cells
    assert read_number(cells[0], decimal_mark(cells)) == expected
