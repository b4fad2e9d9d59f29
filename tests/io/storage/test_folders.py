"""What a folder or a glob may hold: one split, with no copies or gaps; and folders of classes."""

import re
import shutil

import numpy as np
import pytest

import hostglobal as hg
from tests import writers
from tests.helpers import FIXTURES
from tests.io.storage.servers import ROOT


def lay_out(folder, names):
    """Makes files that each have their own name as their one text."""
    for name in names.split():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{{"text": "{name}"}}\n' if ".json" in name else name)
    return folder


def names_in(source):
    return " ".join(row["text"] for row in source)


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("train.txt", "test.txt"),
        ("data/train-0-of-2-a1.txt data/train-1-of-2-b2.txt", "data/test-0-of-1-c3.txt"),
        ("train/a.txt train/deep/b.txt", "val/a.txt"),
        ("de/c4-train.0.txt en/c4-train.0.txt", "de/c4-validation.0.txt"),
        ("pre-training-train.txt", "pre-training-dev.txt"),
        ("myTrainSet.txt", "myTESTSet.txt"),
        ("split=train/0.txt", "split=test/0.txt"),
    ],
)
def test_several_splits_are_refused_and_the_advised_globs_part_them(tmp_path, training, held_out):
    folder = lay_out(tmp_path / "train_and_test", f"{training} {held_out}")
    for given in (folder, folder / "**/*.txt", [folder]):
        with pytest.raises(hg.SourceError, match="several splits") as refusal:
            hg.sources.text(given)
        globs = re.findall(r"'(.*?)'", str(refusal.value))
        assert {names_in(hg.sources.text(glob)) for glob in globs} == {training, held_out}
    assert len(hg.sources.text([folder / "**/*.txt"])) == len(f"{training} {held_out}".split())


def test_a_held_out_split_is_refused_beside_files_that_name_none(tmp_path):
    with pytest.raises(hg.SourceError, match="such as val.txt and part-0.txt"):
        hg.sources.text(lay_out(tmp_path / "data", "part-0.txt part-1.txt val.txt"))


@pytest.mark.parametrize(
    "names",
    [
        "latest.txt train.txt",
        "contest/a.txt interval/a.txt train/a.txt",
        "pretrain.txt test_utils.txt",
        "test-0.txt test-1.txt",
        "train/a.txt train/test_b.txt",
        "extra.txt train.txt",
        "a_train_journey.txt the_turing_test.txt " + " ".join(f"z{n:02}.txt" for n in range(20)),
    ],
)
def test_one_split_is_read_whatever_the_folders_above_it_are_called(tmp_path, caplog, names):
    folder = lay_out(tmp_path / "test/val", names)
    for given in (folder, folder / "**/*.txt", tmp_path / "*/*/**/*.txt"):
        assert names_in(hg.sources.text(given)) == names
    assert not caplog.text


@pytest.mark.parametrize("suffix", writers.FORMATS)
def test_every_format_refuses_several_splits(tmp_path, suffix):
    for split in ("train", "val"):
        writers.write(tmp_path / "data" / split, suffix, (2,))
    with pytest.raises(hg.SourceError, match="several splits"):
        writers.read(tmp_path / "data/*", suffix)
    assert len(writers.read(tmp_path / "data/train", suffix)) == 2


def test_folders_of_flat_tokens_and_of_mds_are_checked_too(tmp_path):
    for split in ("train", "val"):
        np.uint16([1, 2, 3]).tofile(tmp_path / f"{split}.bin")
        shutil.copytree(FIXTURES / "mds/plain", tmp_path / "mds" / split)
    with pytest.raises(hg.SourceError, match="train.bin and val.bin"):
        hg.sources.tokens(tmp_path, seq_len=2, dtype="uint16")
    with pytest.raises(hg.SourceError, match="several splits.* the folder of one split"):
        hg.sources.mds(tmp_path / "mds")
    assert len(hg.sources.mds(tmp_path / "mds/train")) == 6


@pytest.mark.parametrize(
    ("kind", "data", "others"),
    [
        ("text", "a.txt readmeister.md", "README.md LICENSE.txt deep/readme_en.txt"),
        ("jsonl", "a.jsonl metadata.jsonl", "metadata.json a.stats.json dataset_info.json"),
        ("text", "a/README.md b/README.md", ""),
    ],
)
def test_what_describes_a_folders_data_is_passed_over(tmp_path, caplog, kind, data, others):
    folder = lay_out(tmp_path / "data", f"{data} {others}")
    opener = getattr(hg.sources, kind)
    assert names_in(opener(folder)) == data
    assert len(opener(folder / "**/*")) == len(f"{data} {others}".split())
    assert not caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("x.txt x.txt.gz", "both x.txt and x.txt.gz"),
        ("p-00000-of-00004.txt p-00001-of-00004.txt p-00003-of-00004.txt", "none numbered 2\\."),
        ("p_1_of_3.txt p_3_of_3.txt", "2 of the 3 files .* none numbered 2\\."),
        ("de/p-0-of-2.txt en/p-0-of-2.txt en/p-1-of-2.txt", "de/p-0-of-2.txt, and none numbered 1"),
        ("p-0-of-1.txt p-0-of-2.txt p-1-of-2.txt", "left from an earlier writing"),
        ("de/x.txt en/x.txt.gz", None),
        ("p-1-of-2.txt p-2-of-2.txt q-0-of-1.txt", None),
        ("a/p-0-of-2.txt b/p-1-of-2.txt", None),
    ],
)
def test_a_folder_with_a_copy_or_a_gap_is_refused_but_a_glob_is_not(tmp_path, names, message):
    folder = lay_out(tmp_path / "data", names)
    assert names_in(hg.sources.text(folder / "**/*")) == names
    if message is None:
        assert names_in(hg.sources.text(folder)) == names
    else:
        with pytest.raises(hg.SourceError, match=message):
            hg.sources.text(folder)


def labels_of(source):
    return [example["label"] for example in source]


def test_a_split_that_lacks_a_class_of_another_needs_its_classes(tmp_path, caplog):
    root = lay_out(
        tmp_path / "data",
        "train/ant/0.jpg train/bee/0.jpg train/cat/0.jpg val/ant/0.jpg val/cat/0.jpg "
        "test/unknown/0.jpg backup/ant/0.jpg backup/dog/0.jpg",
    )
    train = hg.sources.images(root / "train")
    for given in (root / "val", f"{root}/val/", root / "train/../val"):
        with pytest.raises(hg.SourceError, match="lacks the class 'bee', which train .* classes="):
            hg.sources.images(given)
    assert labels_of(hg.sources.images(root / "val", classes=train.classes)) == [0, 2]

    lay_out(root, "val/bee/0.jpg")
    assert labels_of(hg.sources.images(root / "val")) == [0, 1, 2]
    assert not caplog.text


@pytest.mark.parametrize("folders", ["test train", "train", "seg_pred seg_test seg_train"])
def test_the_folder_above_the_splits_is_not_taken_for_classes(tmp_path, folders):
    root = lay_out(tmp_path / "data", " ".join(f"{x}/cat/0.jpg" for x in folders.split()))
    with pytest.raises(hg.SourceError, match=r"named as splits are.* as in \S*train; .* classes="):
        hg.sources.images(root)
    assert hg.sources.images(root, classes=folders.split()).classes == folders.split()


@pytest.mark.parametrize("classes", ["bus train", "bullet_train steam_train", "invalid valid"])
def test_a_class_may_be_called_as_a_split_is(tmp_path, classes):
    root = lay_out(tmp_path / "data", " ".join(f"{name}/0.jpg" for name in classes.split()))
    assert hg.sources.images(root).classes == classes.split()


def paths_in(source):
    return " ".join(example["path"] for example in source)


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("cat/train/a.jpg dog/train/deep/a.jpg", "cat/test/a.jpg dog/test/a.jpg"),
        ("cat/v1/train/a.jpg dog/v1/train/a.jpg", "cat/v1/val/a.jpg dog/v1/val/a.jpg"),
        ("cat/train_1.jpg cat/train_2.png dog/train_1.jpg", "cat/test_1.jpg dog/test_7.jpg"),
        ("cat/cat_train_1.jpg dog/dog_train_1.jpg", "cat/cat_val_1.jpg dog/dog_val_1.jpg"),
        ("cat/train/de/a.jpg cat/train/en/a.jpg", "cat/test/de/a.jpg cat/test/en/a.jpg"),
    ],
)
def test_splits_inside_classes_are_refused_and_the_advice_parts_them(tmp_path, training, held_out):
    root = lay_out(tmp_path / "data", f"{training} {held_out}")
    for classes in (None, ["cat", "dog"]):
        with pytest.raises(hg.SourceError, match="several splits inside") as refusal:
            hg.sources.images(root, classes=classes)
    globs = re.findall(r"'(.*?)'", str(refusal.value))
    assert {paths_in(hg.sources.images(glob)) for glob in globs} == {training, held_out}
    everything = hg.sources.images(root, allow="several-splits")
    assert len(everything) == len(f"{training} {held_out}".split())


def test_a_split_inside_classes_has_the_labels_of_them_all(tmp_path):
    root = lay_out(tmp_path / "data", "ant/train/0.jpg bee/train/0.jpg bee/val/0.jpg")
    assert labels_of(hg.sources.images(root / "*/train")) == [0, 1]
    assert labels_of(hg.sources.images(root / "*/val")) == [1]
    with pytest.raises(hg.SourceError, match="has images in 'test'"):
        hg.sources.images(root / "*/test")


@pytest.mark.parametrize(
    ("folder", "names"),
    [
        ("data", "cat/day/0.jpg cat/night/0.jpg"),
        ("data", "cat/train/0.jpg dog/train/0.jpg"),
        ("data", "cat/0.jpg cat/test.jpg"),
        ("data", "bus/bus_0.jpg cab/cab_0.jpg test_tube/test_tube_0.jpg train/train_0.jpg"),
        ("data", "vehicle/bus/0.jpg vehicle/train/0.jpg"),
        ("train", "cat/test_0.jpg cat/train_0.jpg"),
    ],
)
def test_classes_may_have_other_folders_and_names_inside_them(tmp_path, caplog, folder, names):
    assert paths_in(hg.sources.images(lay_out(tmp_path / folder, names))) == names
    assert not caplog.text


def test_beside_classes_only_pictures_that_would_be_lost_are_refused(tmp_path, caplog):
    root = lay_out(tmp_path / "data", "LICENSE.txt preview.png cat/0.jpg cat/0.xml dog/0.jpg")
    assert labels_of(hg.sources.images(root)) == [0, 1]

    lay_out(root, "dog/1.svg")
    with pytest.raises(hg.SourceError, match="'dog/1.svg'.* allow=\"unread-images\""):
        hg.sources.images(root)
    assert labels_of(hg.sources.images(root, allow="unread-images")) == [0, 1]
    assert not caplog.text


def test_the_hub_is_checked_as_a_folder_is(hub):
    names = "data/train-0-of-1.txt data/test-0-of-1.txt cut/a-1-of-2.txt "
    names += "pets/train/cat/0.jpg pets/train/dog/0.jpg pets/test/dog/0.jpg"
    hub.commit({name: name.encode() for name in names.split()})
    for given in ("data", "data/*.txt"):
        with pytest.raises(hg.SourceError, match=f"several splits.*'{ROOT}/data/train-0-of-1.txt'"):
            hg.sources.text(f"{ROOT}/{given}")
    assert names_in(hg.sources.text(f"{ROOT}/data/train-*")) == "data/train-0-of-1.txt"
    assert len(hg.sources.text([f"{ROOT}/data/*.txt"])) == 2
    with pytest.raises(hg.SourceError, match="1 of the 2 files"):
        hg.sources.text(f"{ROOT}/cut")
    with pytest.raises(hg.SourceError, match="lacks the class 'cat'"):
        hg.sources.images(f"{ROOT}/pets/test")
    assert paths_in(hg.sources.images(f"{ROOT}/pets/*/cat", classes=["test", "train"])) == (
        "train/cat/0.jpg"
    )
