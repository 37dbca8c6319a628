import numpy as np
import pandas as pd
import pytest

from flowpop.data.tables import numeric_column, read_table, write_table
from flowpop.errors import InputError

CLEAN = "name,gps,ifar_yr\n007,1238782700.25,0.5\nNA,1239082262.5,inf\n"


def read(tmp_path, text, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(path, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " | "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("name,gps,ifar_yr", " Name ,GPS,IFAR yr"),
        CLEAN.replace("\n", ",,\n\n,,\n"),
        "Events by name, for O3,\n\n" + CLEAN,
        "# name, time and rank\n" + CLEAN.replace("NA,", "# skipped,1,2\nNA,"),
        "# Name, GPS, ifar_yr\n007 1238782700.25 0.5\nNA 1239082262.5 inf",
        '"name","gps","ifar_yr"\n"007","1238782700.25","0.5"\n"NA","1239082262.5","Inf"\n',
        ",name,gps,ifar_yr\n0,007,1238782700.25,0.5\n1,NA,1239082262.5,inf\n",
    ],
)
def test_ordinary_forms_give_the_same_table(tmp_path, text):
    assert read(tmp_path, text).to_dict("list") == {
        "name": ["007", "NA"],
        "gps": [1238782700.25, 1239082262.5],
        "ifar_yr": [0.5, np.inf],
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("name,gps\n", "no rows"),
        ("name,gps,GPS\na,1,2\n", "'gps' appears twice"),
        (CLEAN + "c,12", "line 4: 2 cells"),
        (CLEAN + "c,12,0,5\n", "line 4: 4 cells"),
        ('name,note\na,"open\nb,x\n', "quot"),
        ("a,1,2\n" + CLEAN, "line 1: a row stands above"),
        ("name;x\na;0,5\nb;1.234\n", "'1.234' in column 'x' is ambiguous"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"name\n\xe9\n", "UTF-8"),
    ],
)
def test_faults_are_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"table\.csv.*{cause}"):
        read(tmp_path, text)


def test_a_heading_may_hold_another_separator(tmp_path):
    for text in ("name;mass, in Msun\na b;1\n", 'name,"mass, in Msun"\na b,1\n'):
        assert read(tmp_path, text).to_dict("list") == {"name": ["a b"], "mass,_in_msun": [1]}
    assert read(tmp_path, "Name\nmy event\n").to_dict("list") == {"name": ["my event"]}


def test_a_spreadsheets_error_value_is_no_comment(tmp_path):
    table = read(tmp_path, "statistic,weight\n61,1\n#DIV/0!,1\n")
    with pytest.raises(InputError, match="line 3"):
        numeric_column(table, "statistic", "table")


def test_size_limit(tmp_path):
    with pytest.raises(InputError, match="over 10 bytes"):
        read(tmp_path, CLEAN, max_bytes=10)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("x", "holds 'x'"), ("", "is blank"), ("inf", "finite"), ("-1", "0 to 9"), ("1,234", "point")],
)
def test_a_bad_number_is_located(tmp_path, cell, cause):
    table = read(tmp_path, f"title\nname;x\na;1\n\nb;{cell}\n")
    with pytest.raises(InputError, match=f"^file, line 5: column 'x'.*{cause}"):
        numeric_column(table, "x", "file", low=0, high=9)


def test_a_misspelt_column_is_pointed_out(tmp_path):
    with pytest.raises(InputError, match=r"'statistic' is missing.*'statistc'"):
        numeric_column(read(tmp_path, "statistc,weight\n1,2\n"), "statistic", "file")


def test_written_text_is_no_formula_and_reads_back(tmp_path):
    names = ["=1+1", "+a", "-2", "@x", "#1", "'=q", "a,b", 'say "hi"', "007", "1e5", "é", "a\n#b"]
    rng = np.random.default_rng(0)
    values = rng.normal(size=len(names)) * 10.0 ** rng.integers(-300, 300, len(names))
    write_table(pd.DataFrame({"name": names, "=x": values}), tmp_path / "out.csv")
    raw = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert not any(cell[0] in "=+-@" for cell in [*raw["name"], *raw.columns])
    assert read_table(tmp_path / "out.csv").to_dict("list") == {"name": names, "=x": list(values)}
