import csv
import gzip
import io

import duckdb
import numpy as np
import pandas
import polars
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import hostglobal as hg
from hostglobal.data.formats.arrow import by_piece
from hostglobal.data.sources.source import dataset_of
from tests.helpers import make_mesh

TABLE = {
    "id": [1, 2, 3],
    "score": [0.5, None, -1e-9],
    "text": ['say "é",\nthen go', "null", "NA"],
    "zip": ["007", "12", "13"],
}
SMALL_PIECES = settings(max_examples=60, suppress_health_check=list(HealthCheck))


@pytest.fixture
def read(tmp_path_factory):
    def read(*contents, name="a.csv", kind="csv", **options):
        folder = tmp_path_factory.mktemp("files")
        for number, content in enumerate(contents):
            (folder / f"{number}{name}").write_bytes(
                content if type(content) is bytes else content.encode()
            )
        return getattr(hg.sources, kind)(folder, **options)

    return read


def by_column(source):
    rows = list(source)
    return {key: [row[key] for row in rows] for key in rows[0]}


def line_of(row):
    """One row as Python writes it. Some versions quote only the line breaks of their terminator."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerow(row)
    return text.getvalue().removesuffix("\r\n")


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
@pytest.mark.parametrize("writer", ["pandas", "polars", "duckdb"])
def test_what_the_usual_writers_wrote_comes_back(tmp_path, writer, suffix):
    path, mark = tmp_path / f"a.{suffix}", ",\t"[suffix == "tsv"]
    if writer == "pandas":
        pandas.DataFrame(TABLE).to_csv(path, sep=mark, index=False)
    elif writer == "polars":
        polars.DataFrame(TABLE).write_csv(path, separator=mark)
    else:
        duckdb.from_arrow(polars.DataFrame(TABLE).to_arrow()).write_csv(str(path), sep=mark)
    assert by_column(hg.sources.csv(path)) == TABLE


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "", "-3"], [1, None, -3]),
        (["1", "2.5", "inf"], [1.0, 2.5, np.inf]),
        (["1", "02"], None),
        (["1", "+49"], None),
        (["1", "NA"], None),
        (["nan", ""], None),
        (["1", "9" * 20], None),
        (["0.5", str(2**53 + 1)], None),
    ],
)
def test_a_column_is_numbers_only_if_every_file_agrees_and_nothing_is_lost(read, cells, expected):
    found = by_column(read(*(f"x,y\n{cell},0\n" for cell in cells)))["x"]
    assert found == (expected or cells)
    assert type(found[0]) is (type(np.array(expected[0])[()]) if expected else str)


@SMALL_PIECES
@given(
    st.lists(
        st.tuples(
            *[st.text('a,\t"\r\n é', max_size=6).map("x".__add__), st.text('a,"\n', max_size=3)]
        ),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_any_cells_come_back_wherever_a_file_is_cut(read, monkeypatch, rows, end, is_compressed):
    monkeypatch.setattr(by_piece, "PIECE_BYTES", 7)
    monkeypatch.setattr(by_piece, "_HEAD_BYTES", 4)
    content = ("\ufeff" + "".join(line_of(row) + end for row in [("a", "b"), *rows])).encode()
    source = read(gzip.compress(content) if is_compressed else content)
    assert [tuple(row.values()) for row in source] == rows
    assert list(dataset_of(source).shard(0).stream()) == list(source)


def test_the_options_mend_what_their_errors_name(read):
    assert by_column(read("a;b\n1;2\n", delimiter=";")) == {"a": [1], "b": [2]}
    assert by_column(read("a;b\n1;2\n", delimiter=",")) == {"a;b": ["1;2"]}
    assert by_column(read("1,1\n3,4\n", header=["a", "b"], columns=["b"])) == {"b": [1, 4]}
    assert by_column(read("a,b\n1,2\n", "b,a\n3,4\n")) == {"a": [1, 4], "b": [2, 3]}
    row = read("a,b,c\n007,1,true\n", types={"a": "int", "b": str, "c": "bool"})[0]
    assert row == {"a": 7, "b": "1", "c": True}
    bare = 'a\tb\n"Hi," she said\t5" long\n'
    assert read(bare, name="a.tsv")[0] == {"a": '"Hi," she said', "b": '5" long'}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\n1,2\n3,4,5\n", {}, "a.csv, line 3: '3,4,5' has 3 cells"),
        ('a,b\n1,"2\n3,4\n', {}, "line 2: a cell starts with a quote"),
        ('a,b\n"1" or so,2\n', {}, "line 2: a cell starts with a quote"),
        (b"a,b\n1,\xe9\n", {}, "line 2: the byte 0xe9 is not UTF-8"),
        ("a,b\n1,2\n".encode("utf-16"), {}, "perhaps UTF-16"),
        ("a,b\n1,2\n".encode("utf-16-le"), {}, "perhaps UTF-16"),
        (b"a,b\n1,padded\0\n", {}, "remove the NULs"),
        ('a, b\n1, "x"\n', {}, "a space before a quote"),
        ("a,,\n1,2,3\n", {"header": True}, "several columns with no name"),
        ('a\tb\n1\t"x" y\n', {"quoting": True}, "do not pair up"),
        ("a,a\n1,2\n", {}, "two columns named 'a'"),
        ("a,b\n1,2\n1,x\n", {"types": {"b": "int"}}, "'b' is 'x' in record 1 of"),
        ("a,b\n1,2\n", {"columns": ["c"]}, "no column 'c'"),
        ("a,b\n1,2\n", {"header": False}, "a list of names"),
        ('{"a": 1}\n', {}, "is JSON text"),
        ("a,b\n", {}, "has no rows"),
    ],
)
def test_a_file_that_would_be_misread_is_refused_with_its_line(read, content, options, message):
    with pytest.raises((hg.SourceError, hg.ConfigError), match=message):
        read(content, **options)


@SMALL_PIECES
@given(
    st.lists(st.sampled_from(["", "", "a", "é b"]), max_size=12),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_text_is_lines_paragraphs_or_files_wherever_it_is_cut(read, monkeypatch, lines, end):
    monkeypatch.setattr(by_piece, "PIECE_BYTES", 5)
    monkeypatch.setattr(by_piece, "_HEAD_BYTES", 4)
    whole = "\n".join(lines := [*lines, "last"]) + "\n\n"
    paragraphs = [each.strip("\n") for each in whole.split("\n\n") if each.strip()]
    for by, expected in {"line": lines, "paragraph": paragraphs, "file": [whole]}.items():
        source = read(whole.replace("\n", end), name="a.txt", kind="text", by=by)
        assert by_column(source) == {"text": expected}


def test_a_large_file_is_many_blocks_and_a_file_describes_them(tmp_path, monkeypatch):
    monkeypatch.setattr(by_piece, "PIECE_BYTES", 1 << 12)
    (tmp_path / "a.txt").write_text("".join(f"{number}\n" for number in range(20_000)))
    (tmp_path / "b.csv").write_text("x\n")
    (tmp_path / "run.yaml").write_text(
        "{batch_size: 8, partition: host, shuffle: {lanes: 2}, memory: 256KiB, source: {kind: "
        "text, paths: ., by: Line}}"
    )
    loader = hg.load_config(tmp_path / "run.yaml").loader(mesh=make_mesh(data=1))
    assert list(next(loader)["text"].value) == [
        str(row["records"][0]["record"]) for row in loader.describe(0)
    ]
    with pytest.raises(hg.ConfigError, match="hg.Blocks"):
        hg.load_config(tmp_path / "run.yaml").loader(shuffle=True)


CLEAN = {"name": ["a", "b"], "price": [1.5, 1234.25], "sold": [True, False]}


@pytest.mark.parametrize(
    "content",
    [
        "name,price,sold\na,1.5,True\nb,1234.25,False\n",
        "name;price;sold\na;1.5;true\nb;1234.25;false\n",
        "name;price;sold\na;1,5;TRUE\nb;1234,25;FALSE\n",
        '"name";"price";"sold"\n"a";"1,5";True\n"b";"1.234,25";False\n',
        "name\tprice\tsold\na\t1.5\tTrue\nb\t1234.25\tFalse\n",
        "\ufeffsep=|\r\nname|price|sold\r\na|1.5|True\r\nb|1234.25|False\r\n",
        ',,\n\nname,price,sold\n,,\na,1.5,True\n\n"","",""\nb,1234.25,False\n,,,,\n',
        'name, price, sold\na, 1.5, True\n"b", 1234.25, False\n',
        "name,price,sold,,\na,1.5,True,,\nb,1234.25,False,,\n",
        "name,price,sold\na,    1.5,True \nb,1234.25,False\n",
    ],
)
def test_what_a_spreadsheet_saves_gives_the_clean_rows_with_no_message(tmp_path, caplog, content):
    (tmp_path / "a.csv").write_text(content, newline="")
    for _ in ("cold", "warm"):
        source = hg.sources.csv(tmp_path / "a.csv")
        assert by_column(source) == CLEAN
        assert type(source[0]["sold"]) is np.bool_
        assert list(dataset_of(source).shard(0).stream()) == list(source)
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (",x\n0,a\n1,b\n", {"": [0, 1], "x": ["a", "b"]}),  # pandas' index
        (",0,1\n0,5,6\n", {"": [0], "0": [5], "1": [6]}),
        ("0,1,label\n5,6,a\n", {"0": [5], "1": [6], "label": ["a"]}),
        ("land,2019,2020\nde,1,2\n", {"land": ["de"], "2019": [1], "2020": [2]}),
        ("x\n1\n\n3\n", {"x": [1, 3]}),
        ('x\n1\n""\n3\n', {"x": [1, None, 3]}),
        ("x,y\nTrue,1\n,2\n", {"x": [True, None], "y": [1, 2]}),
        ("x\nTrue\nFalse\nMaybe\n", {"x": ["True", "False", "Maybe"]}),
        ("x\n1\n2\n3\nX\nY\n", {"x": ["1", "2", "3", "X", "Y"]}),
        ("x\n007\n12\n13\n", {"x": ["007", "12", "13"]}),
        ('x\n"1,2"\n"6,8,9"\n"1,2,3"\n', {"x": ["1,2", "6,8,9", "1,2,3"]}),
        ("x\na; b\nc\nd; e\n", {"x": ["a; b", "c", "d; e"]}),
        ("x, y\n1, a b\n", {"x": [1], "y": ["a b"]}),
        ("a|b,c\n1,2\n", {"a|b": [1], "c": [2]}),
        ("x;y, z\na;1\nb;2,5\n", {"x": ["a", "b"], "y, z": [1.0, 2.5]}),
        ("x;y\n1,234;a\n0,5;b\n", {"x": [1.234, 0.5], "y": ["a", "b"]}),
        ('n\tx\n1\t"two\nlines"\n', {"n": [1], "x": ["two\nlines"]}),
    ],
)
def test_a_file_with_one_right_reading_gets_it_with_no_message(read, caplog, content, expected):
    assert by_column(read(content)) == expected
    assert not caplog.text


JOINED_ROWS = 'x\ty\n1\t"a\n2\tb\n3\t12 inch"\n'


@pytest.mark.parametrize(
    ("content", "message", "advice", "expected"),
    [
        ("x;y\n1,234;a\n12;b\n", "'float' if the comma is", {"types": {"x": "float"}}, [1.234, 12]),
        ("x;y\n1,234;a\n12;b\n", "'int' if it marks", {"types": {"x": "int"}}, [1234, 12]),
        ('x\n"1,234"\n2.5\n', "'float' if it marks", {"types": {"x": "float"}}, [1234, 2.5]),
        ('x\n"1,5"\n3\n', "'float' if the comma is", {"types": {"x": "float"}}, [1.5, 3]),
        ('x\n"1,5"\n3\n', "'str' if it is text", {"types": {"x": "str"}}, ["1,5", "3"]),
        ("x;y\n1.234;0,5\n", "every point .* types=", {"types": {"x": "float"}}, [1.234]),
        ("x\n1\nNA\n2\n", "'NA' .* as nulls", {"types": {"x": "int"}}, [1, None, 2]),
        ("x\n1\n2\nTotal\n", "'Total' .* types=", {"types": {"x": "str"}}, ["1", "2", "Total"]),
        ("1,2.5\n3,4\n", "no header.* header=", {"header": ["x", "y"]}, [1, 3]),
        ("1;2,5\n3;4\n", "no header.* header=", {"header": ["y", "x"]}, [2.5, 4]),
        ("1,x\n3,4\n", "no header.* header=True", {"header": True}, [4]),
        ("x\na;b\nc;d\n", "'x', which seems to be a title", {"header": True}, ["a;b", "c;d"]),
        ("x;y, z\na;1,5\n", "delimiter=';'", {"delimiter": ";"}, ["a"]),
        (JOINED_ROWS, "quoting=False", {"quoting": False}, [1, 2, 3]),
        (JOINED_ROWS, "quoting=True", {"quoting": True}, [1]),
        ('x\ty\n"a\t1\nb\t2"\n', "quoting=", {"quoting": False}, ['"a', "b"]),
    ],
)
def test_an_ambiguous_file_is_refused_until_an_argument_settles_it(
    tmp_path, content, message, advice, expected
):
    path = tmp_path / "a.csv"
    path.write_text(content)
    for _ in ("cold", "warm"):
        with pytest.raises(hg.SourceError, match=message):
            hg.sources.csv(path)
        assert by_column(hg.sources.csv(path, **advice))["x"] == expected


@pytest.mark.parametrize("mark", ",;\t")
@pytest.mark.parametrize("title", ["Sales 2024\n", "Sales 2024,\n,\n", "Sales 2024\nDraft\n\n"])
def test_a_title_above_the_header_is_named(read, title, mark):
    with pytest.raises(hg.SourceError, match="starts with 'Sales 2024', which seems to be a title"):
        read((title + "x,y\na,b\nc,d\n").replace(",", mark))


def test_rows_are_the_same_whichever_columns_are_read(read):
    assert by_column(read("x,y\n1,a\n,b\n,\n", columns=["x"])) == {"x": [1, None]}
    with pytest.raises(hg.SourceError, match="quoting=False"):
        read(JOINED_ROWS, name="a.tsv", columns=["x"])


def test_one_files_commas_settle_anothers_and_do_not_outlast_it(tmp_path):
    (tmp_path / "a.csv").write_text("x;y\n1,234;a\n")
    for other, expected in [("0,5", 1.234), ("0.5", 1234)]:
        (tmp_path / f"{other}.csv").write_text(f"x;y\n{other};b\n")
        paths = [tmp_path / "a.csv", tmp_path / f"{other}.csv"]
        source = hg.sources.csv(paths, types={"x": "float"})
        assert source[0]["x"] == expected
        assert len(source.filter([("x", ">", 1000)] if expected > 2 else [("x", ">", 1)])) == 1


def test_a_yaml_file_takes_the_arguments_that_settle_a_doubt(tmp_path):
    (tmp_path / "a.tsv").write_text(JOINED_ROWS.replace("x", "1"))
    (tmp_path / "run.yaml").write_text(
        "{batch_size: 3, partition: host, source: {kind: csv, paths: a.tsv, header: true, "
        "quoting: false}}"
    )
    loader = hg.load_config(tmp_path / "run.yaml").loader(mesh=make_mesh(data=1))
    assert list(next(loader)["y"].value) == ['"a', "b", '12 inch"']


def test_no_finite_number_becomes_infinite(tmp_path):
    (tmp_path / "a.csv").write_text("id,x,y\n12e345,70000,inf\n123456,1,1\n")
    first = hg.sources.csv(tmp_path / "a.csv", types={"y": "float16"})[0]
    assert first == {"id": "12e345", "x": 70000, "y": np.inf}
    with pytest.raises(hg.SourceError, match="'70000' in record 0 .* no float16"):
        hg.sources.csv(tmp_path / "a.csv", types={"x": "float16"})


def test_numbers_in_folder_names_are_not_ordered_as_text(tmp_path):
    for month in (5, 6, 10):
        (tmp_path / f"month={month}").mkdir()
        (tmp_path / f"month={month}/a.csv").write_text(f"x,day\n1,{month:02}\n")
    source = hg.sources.csv(tmp_path, columns=["day", "month"], types={"day": "str"})
    with pytest.raises(hg.ConfigError, match="'10' compares otherwise with '6'"):
        source.filter([("month", ">=", "6")])
    assert len(source.filter([("month", "in", ["6", "10"])])) == 2
    assert len(source.filter([("day", ">=", "06")])) == 2


@pytest.mark.parametrize(
    ("kind", "name", "words"),
    [("csv", "b.csv.bz2", "only gzip and zstd"), ("parquet", "_delta_log/0.json", "Delta table")],
)
def test_a_folder_is_refused_if_its_plain_files_are_not_its_data(tmp_path, kind, name, words):
    (tmp_path / "_delta_log").mkdir()
    for each in (f"a.{kind}", name):
        (tmp_path / each).write_text("x\n1\n")
    with pytest.raises(hg.SourceError, match=words):
        getattr(hg.sources, kind)(tmp_path)
