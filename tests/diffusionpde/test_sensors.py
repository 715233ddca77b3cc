from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfgen.data.formats.delimited import decimal_mark, read_number
from hfgen.diffusionpde.sensors.table import read_sensors
from hfgen.errors import UserError
from support.data import put
from support.fields import SCIENCE, A, U, smooth, untrained, weather

CLEAN = "field,row,col,value\nu,1,2,0.25\na,0,11,1200.5\nu,7,0,-0.003\n"
EXPECTED = {"a": ([[0, 11, 1, 1]], [1200.5], [0.1]), "u": ([[1, 2, 1, 1], [7, 0, 1, 1]], [0.25, -0.003], [0.1, 0.1])}


@cache
def model(kind):
    """`plain` has no coordinates. The others are t in K around the globe, with land at 17°N 0°E and 30°E."""
    if kind == "plain":
        np.savez("plain.npz", a=200 * A, u=100 * U)
        return untrained("plain.npz")
    values = 290 + smooth(20)
    values[:, 0, :2] = np.nan
    data = weather(values)
    (data.expand_dims(level=[500, 850], axis=1) if kind == "levels" else data).to_netcdf("t.nc")
    return untrained("t.nc", frames=3 if kind == "frames" else None)


def read(content, noise=0.1, kind="plain", time=None):
    observations, _ = read_sensors(put("sensors.csv", content), model(kind), noise, time)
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
        ("u,,1,1", "line 5, column row: it is empty"),
        ("u,1,1,wet", "line 5, column value: 'wet' is not a number"),
        ("u,1,2,1.25", "lines 2 and 5: u reads 0.25 and 1.25 at one place"),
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
        ("field,x,y,value\nu,1,1,1\n", 1, "no header line with the columns row and col, .* had no coordinates"),
        ("field,row,col,value,Value\nu,1,1,1,2\n", 1, "two columns for value"),
        ("field,row,col,value\n", 1, "lists no sensors"),
        (CLEAN, None, "line 2: the sensor of u needs its noise"),
        (CLEAN, {"u": 1}, "line 3: the sensor of a needs its noise"),
    ]:
        with pytest.raises(UserError, match=message):
            read(content, noise)
    with pytest.raises(UserError, match="No such file"):
        read_sensors(Path("missing.csv"), model("plain"), 1)


ON_THE_MAP = [[2.75, 11.5, 1, 1], [7, 2, 1, 1]], [291.15, 288.15], [0.1, 0.1]


@pytest.mark.parametrize(
    "content",
    [
        "station,lat,lon,t\nA,14.25,345,291.15\nB,12,0,\nC,10,60,288.15\nD,99,0,NaN\nE,12,0,-999\n",
        "Longitude;Latitude;T\n-15;14,25;291,15\n60;10;288,15\n",
        "latitude,longitude,t\ndegrees_north,degrees_east,degree_C\n14.25,-15,18\n10,60,15\n",
        "lat (°),lon (°W),t [degrees Celsius],t_err\n14.25,15,18,0.1\n10,-60,15,\n",
        "lat,lon,t (F),sigma\n14.25N,15 W,64.4,0.18\n10°N,60°E,59,0.18\n",
        "time,variable,y,x,value,unit,variance\n2020,t,14.25,345,18,°C,0.01\n2020,t,10,60,288.15,K,0.01\n",
        "lat,lon,height,value\n14.25,345,2,291.15\n9.7,60,10,288.15\n",
        "row,col,t\n2.75,11.5,291.15\n7,2,288.15\n",
    ],
)
def test_stations_read_the_same_in_any_layout_convention_and_unit(content):
    found = read(content, kind="map")
    for own, expected in zip(found["t"], ON_THE_MAP, strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-6)


def test_what_was_read_is_said():
    table = put("s.csv", "name,lat,lon,t (degC),depth\nA,14,60,18,1\nB,12,60,NA,1\nC,12,90,17,2\n")
    assert read_sensors(table, model("map"), 0.1).notes == [
        "t: 2 sensors by lat and lon, reading 290.15 to 291.15 K, with a noise of 0.1 K.",
        "Converted from degC to K.",
        "Skipped 1 empty reading.",
        "Columns that were not used: name, depth.",
    ]


DATED = "date,lat,lon,t\n2020-01-30,12,0,290\n2020-02-01,13,0,291\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lat,lon,t\n12,0,290\n16.8,10,290\n", "line 3: the sensor at lat 16.8, lon 10 is on a masked node"),
        ("lat,lon,t\n18,0,290\n", "line 2: .* off the model's grid: lat 17 to 10 degrees_north"),
        ("lat,lon,t\n12,0,18\n", r"line 2: t reads 18, but the training data has 290 ± .* state its unit"),
        ("lat,lon,t (m/s)\n12,0,18\n", "line 2: m/s cannot be converted to the model's K"),
        ("lat,lon,temp\n12,0,290\n", "no header line with the columns lat and lon .* named after a field: t"),
        ("lat,lon,t,sigma,error\n12,0,290,1,2\n", "two columns for noise: sigma and error"),
        (DATED, "readings of 2 times, .* --time '2020-02-01'"),
        ("year,month,lat,lon,t\n2020,1,12,0,290\n2020,7,13,0,290\n", "2 times, 2020-01, 2020-07"),
    ],
)
def test_a_doubtful_station_is_refused(content, message):
    with pytest.raises(UserError, match=message):
        read(content, kind="map")


def test_times_frames_and_levels_choose_the_field():
    def values(*arguments, **options):
        return {name: found[1] for name, found in read(*arguments, **options).items()}

    assert values(DATED, kind="map", time="2020-02") == {"t": [291]}
    assert values(DATED, kind="map", time="all") == {"t": [290, 291]}
    by_frame = "frame,lat,lon,t\n0,12,0,290\n2,13,0,291\n"
    assert values(DATED, kind="frames") == values(by_frame, {"t": 1}, "frames") == {"t_0": [290], "t_2": [291]}
    assert values("lat,lon,level,t\n12,0,850,290\n12,0,500,288\n", kind="levels") == {"t_500": [288], "t_850": [290]}
    with pytest.raises(UserError, match="line 3: the time '2020-02-02' is none of the model's 3 frames"):
        read(DATED.replace("02-01", "02-02"), kind="frames")


def test_the_tables_that_were_once_misread():
    pipe = untrained(SCIENCE / "packed.nc")

    def at_the_sensor(name):
        result = pipe(pipe.read_sensors(SCIENCE / name, 0.1), sampler="gaussian", generator=pipe.generators(400, 0))
        return result.mean[0, 4, 6], result.std[0, 4, 6]

    assert at_the_sensor("station_height.csv") == pytest.approx((292, 0.1), abs=0.015)
    assert at_the_sensor("sigma_column.csv")[1] == pytest.approx(1, abs=0.25)
    with pytest.raises(UserError, match="readings of 2 times"):
        at_the_sensor("two_dates.csv")
    with pytest.raises(UserError, match="lines 2 and 3: sst reads 290 and 294 at one place"):
        pipe.read_sensors(SCIENCE / "two_dates.csv", 0.1, "all")
    (seen,), notes = read_sensors(SCIENCE / "lat_lon.csv", pipe, 0.1)
    assert seen.operator.boxes.tolist() == [[4.25, 6.5, 1, 1]] and "Skipped 1 empty reading." in notes


@given(st.floats(-1e12, 1e12), st.sampled_from(["", ".3f", ",.3f", ".2e", ",.0f"]), st.booleans())
def test_numbers_survive_any_notation(number, style, continental):
    cells = [format(number, style), "0.5", "1,000.5"]
    expected = float(cells[0].replace(",", ""))
    cells = [cell.translate(str.maketrans(",.", ".,")) for cell in cells] if continental else cells
    assert read_number(cells[0], decimal_mark(cells)) == expected
