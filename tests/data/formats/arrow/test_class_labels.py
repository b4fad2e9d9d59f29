"""Files of Parquet or Arrow in which Hugging Face's labels are numbered alike, or are not."""

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hostglobal as hg
from hostglobal.data.formats.arrow import parquet
from hostglobal.data.formats.arrow.parquet import ParquetFormat
from hostglobal.io.cache.preparation import preparing
from tests.helpers import make_mesh


def write(folder, kind, *names_by_file, is_nested=False):
    """Writes a file for each list of names. Its one row has the last of its classes."""
    folder.mkdir(exist_ok=True)
    for number, names in enumerate(names_by_file):
        feature = datasets.ClassLabel(names=names.split())
        label = feature.num_classes - 1
        if is_nested:
            feature = {"kinds": datasets.List(feature)}
            label = {"kinds": [label]}
        schema = datasets.Features({"n": datasets.Value("int64"), "label": feature}).arrow_schema
        table = pa.table({"n": [number], "label": [label]}, schema)
        if kind == "parquet":
            pq.write_table(table, folder / f"{number}.parquet")
        else:
            with pa.ipc.new_stream(str(folder / f"{number}.arrow"), schema) as writer:
                writer.write_table(table)
    return folder


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_waves_may_have_more_classes_but_no_other_name_for_one(tmp_path, kind):
    def two_waves(folder):
        rolling = hg.Rolling(folder, getattr(hg.sources, kind), files=1)
        return next(hg.Loader(rolling, batch_size=2, mesh=make_mesh(data=1), epochs=None))

    batch = two_waves(write(tmp_path / "more", kind, "cat", "cat dog"))
    assert sorted(batch["label"].tolist()) == [0, 1]
    with pytest.raises(hg.SourceError, match=r"name of class 1 of 'label' is (dog|fox), and was"):
        two_waves(write(tmp_path / "others", kind, "cat dog", "cat fox"))


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
@pytest.mark.parametrize(("is_nested", "path"), [(False, "label"), (True, "label.kinds")])
def test_a_number_that_stands_for_two_classes_is_refused(tmp_path, kind, is_nested, path):
    folder = write(tmp_path / "data", kind, "cat", "cat dog", "cat fox", is_nested=is_nested)
    opener = getattr(hg.sources, kind)
    message = f"'{path}', 1 stands for 'dog' in .*1.{kind}, but for 'fox' in .*2.{kind}"
    for _ in ("cold", "warm"):
        with pytest.raises(hg.SourceError, match=message):
            opener(folder)
    assert list(opener(folder, columns=["n"])) == [{"n": 0}, {"n": 1}, {"n": 2}]
    assert len(hg.sources.concat([opener(file) for file in folder.iterdir()])) == 3


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_files_may_add_classes_after_those_that_they_share(tmp_path, caplog, kind):
    folder = write(tmp_path / "data", kind, "cat dog", "cat dog", "cat dog fox")
    assert [row["label"] for row in getattr(hg.sources, kind)(folder)] == [1, 1, 2]
    assert not caplog.text


def test_a_file_that_names_no_classes_is_read_beside_one_that_does(tmp_path):
    folder = write(tmp_path / "data", "parquet", "cat dog")
    pq.write_table(pa.table({"n": [1], "label": [0]}), folder / "1.parquet")
    assert [row["label"] for row in hg.sources.parquet(folder)] == [1, 0]


def test_a_warm_start_compares_classes_with_no_footer(tmp_path, monkeypatch):
    folder = write(tmp_path / "data", "parquet", "cat dog", "cat dog fox")
    hg.sources.parquet(folder)
    monkeypatch.setattr(parquet, "metadata_of", None)
    assert len(hg.sources.parquet(folder)) == 2


def test_prepare_checks_files_whose_index_says_nothing_of_classes(tmp_path, monkeypatch):
    folder = write(tmp_path / "data", "parquet", "cat dog", "dog fox")
    scan = ParquetFormat.scan

    def scan_as_released(self, number):
        return {key: value for key, value in scan(self, number).items() if key != "classes"}

    monkeypatch.setattr(ParquetFormat, "scan", scan_as_released)
    hg.sources.parquet(folder)
    with preparing(only_checks=False), pytest.raises(hg.SourceError, match="0 stands for 'cat'"):
        hg.sources.parquet(folder)
