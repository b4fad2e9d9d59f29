"""A first row of CSV that is data is refused, and one that names the columns is not."""

import gzip

import pytest

import hostglobal as hg


def written(folder, rows, name="a.csv"):
    """A file of rows that are given with a slash between them."""
    content = rows.replace(" / ", "\n").encode() + b"\n"
    path = folder / name
    path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return path


@pytest.mark.parametrize(
    "rows",
    [
        "a.jpg,0 / b.jpg,1 / c.jpg,0",
        "a.jpg,cat / b.jpg,dog / c.jpg,cat",
        "a.jpg,ant / b.jpg,bee",
        "a.jpg,NA / b.jpg,1 / c.jpg,0",
        "a.jpg,0,1,2 / b.jpg,5,3,4",
        "a.jpg / b.jpg / c.png",
        "s3://b/x,ant / s3://b/y,bee",
        "img_001,ant / img_002,bee",
        "2024-01-01,sun / 2024-01-02,rain",
        "Great film,pos / Awful,neg / Loved it,pos",
        "Ann,True / Bob,False",
        "Ann,31,1.7 / Bob,NA,1.8 / Cy,25,1.6",
        "Ann,0,1 / Bob,1,0",
        "Ann,1990,2020 / Bob,1985,2015",
        "Ann,1990 / Bob,1985",
        "0,1,cat / 1,0,dog / 1,1,cat",
    ],
)
def test_a_first_row_that_is_like_the_others_is_refused_until_header_is_given(tmp_path, rows):
    path = written(tmp_path, rows)
    row_count = rows.count(" / ") + 1
    names = list("uvwx")[: rows.partition(" / ")[0].count(",") + 1]
    as_text = dict.fromkeys(names, "str")
    for _ in ("cold", "warm"):
        with pytest.raises(hg.SourceError, match="no header.* header= .* header=True"):
            hg.sources.csv(path)
    source = hg.sources.csv(path, header=names, types=as_text)
    assert " / ".join(",".join(row.values()) for row in source) == rows
    if "NA" not in rows:
        assert len(hg.sources.csv(path, header=True)) == row_count - 1


@pytest.mark.parametrize("name", ["a.tsv", "a.csv.gz"])
def test_a_missing_header_is_found_with_any_delimiter_or_compression(tmp_path, name):
    with pytest.raises(hg.SourceError, match="no header"):
        hg.sources.csv(written(tmp_path, "Ann\t0 / Bob\t1", name))


@pytest.mark.parametrize(
    "rows",
    [
        "picture,kind / a.jpg,0 / b.jpg,1",
        "picture,cat / a.jpg,cat / b.jpg,dog",
        "question,answer / Why,So / How,Thus",
        "word,meaning / word,a unit / cat,an animal",
        "sepal.length,sepal.width / 5.1,3.5 / 4.9,3.0",
        "x1,x2 / 1,2 / 3,4",
        ",0,1,2 / 0,5,6,7 / 1,1,2,3",
        ",0 / a,5 / b,6",
        "0,1,kind / 5,6,a / 7,8,b",
        "name,0,1 / Ann,1,0 / Bob,0,1",
        "name,2019,2020 / de,1,2 / fr,3,4",
        "land,2020,2019 / de,2000,2500 / fr,3,4",
        "land,2019 / de,83 / fr,67",
        "land,2020-01-01,2020-01-02 / de,1,2 / fr,3,4",
        "model,0.1,0.5,0.9 / a,0.3,0.2,0.8 / b,0.1,0.2,0.9",
        "model,10,100 / a,0.3,0.2 / b,0.1,0.2",
        "picture,0,1 / a.jpg,1,0 / b.jpg,0,1",
        "en,de / cat,Katze / en,de / dog,Hund",
    ],
)
def test_a_header_is_taken_with_no_message_even_if_it_has_numbers(tmp_path, caplog, rows):
    header, *others = rows.split(" / ")
    source = hg.sources.csv(written(tmp_path, rows))
    assert set(source[0]) == set(header.split(","))
    assert len(source) == len(others)
    assert not caplog.text


def test_naming_a_column_of_the_first_row_says_that_it_is_the_header(tmp_path):
    path = written(tmp_path, "model,5 / a,3 / b,4")
    with pytest.raises(hg.SourceError, match="no header"):
        hg.sources.csv(path)
    assert list(hg.sources.csv(path, columns=["5"])) == [{"5": 3}, {"5": 4}]
