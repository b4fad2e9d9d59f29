"""Images are never mistaken for others, taken from the wrong folder, or silently left out."""

import dataclasses
import json
import shutil

import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.sources.source import dataset_of
from tests.data.text.chat.conversations import assistant, user
from tests.data.text.corpus import write_jsonl
from tests.data.text.images.pictures import (
    IMAGE,
    OPTIONS,
    SLOTS,
    chats,
    picture,
    record,
    shown,
    text,
)
from tests.helpers import make_mesh

# Of one height, width and length.
ONE = picture(2, form="BMP", noise=1)
OTHER = picture(2, form="BMP", noise=2)
MARKED = dataclasses.replace(SLOTS, marker="<image>")


def in_folder(folder, records, image):
    folder.mkdir()
    (folder / "a.bmp").write_bytes(image)
    return hg.sources.jsonl(write_jsonl(folder / "a.jsonl", records))


def saying(question, **columns):
    return {"messages": [user(question), assistant("a")]} | columns


def as_parquet(folder, records, **options):
    parquet.write_table(pyarrow.Table.from_pylist(records), folder / "a.parquet")
    return hg.sources.parquet(folder / "a.parquet", **options)


def digests(source):
    identity = dataset_of(source).identity
    return {identity.metadata_digest, identity.content_digest(), identity.documents_digest} - {None}


def test_other_images_have_another_identity_and_a_copy_has_the_same(tmp_path):
    one = chats(in_folder(tmp_path / "one", [record(["a.bmp"])], ONE))
    other = chats(in_folder(tmp_path / "other", [record(["a.bmp"])], OTHER))
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    copy = chats(hg.sources.jsonl(tmp_path / "copy/a.jsonl"))
    absolute = chats(in_folder(tmp_path / "full", [record([str(tmp_path / "full/a.bmp")])], ONE))
    assert digests(one) == digests(copy) == digests(absolute)

    inline = [chats([record([image])]) for image in (ONE, OTHER)]
    mapped = [source.map(dict) for source in inline]
    own = [[{"tokens": [1, 2], "images": [image]}] for image in (ONE, OTHER)]
    assert not digests(one) & digests(other)
    assert not digests(inline[0]) & digests(inline[1])
    for pair in ([one, other], inline, mapped, own):
        first, second = (hg.Pack(source, seq_len=64, max_images=1) for source in pair)
        assert not digests(first) & digests(second)

    options = {"batch_size": 1, "mesh": make_mesh(data=1), "transform": lambda x, _: x["tokens"]}
    state = hg.Loader(one, **options).get_state()
    hg.Loader(copy, **options).set_state(state)
    with pytest.raises(hg.HostGlobalError):
        hg.Loader(other, **options).set_state(state)


def test_after_a_zip_a_path_starts_from_the_file_that_has_it(tmp_path):
    records = in_folder(tmp_path / "data", [record(["a.bmp"]) | {"id": 7}], ONE)
    scores = in_folder(tmp_path / "scores", [{"id": 7, "score": 1}], OTHER)
    zipped = hg.sources.zip([scores, records])
    for view in (zipped, zipped.select([0, 0]), hg.sources.zip([scores, records.map(dict)])):
        assert chats(view)[0]["images"] == [ONE]

    both = in_folder(tmp_path / "both", [{"id": 7, "images": ["a.bmp"]}], OTHER)
    for view in (zipped.map(dict), hg.sources.zip([both, records])):
        with pytest.raises(hg.SourceError, match="could be under .* map before the zip"):
            chats(view, bad="drop")
    assert chats(zipped.map(lambda each: each | {"images": [ONE]}))[0]["images"] == [ONE]


OLLAMA = user("q") | {"images": [ONE]}


@pytest.mark.parametrize(
    ("bad_record", "slots", "fix"),
    [
        (saying("q", image=ONE), MARKED, 'column="image"'),
        (saying("<image>q", image_path="a.bmp"), MARKED, 'column="image_path"'),
        ({"messages": [OLLAMA, assistant("a")]}, MARKED, "'images' beside its text"),
        ({"messages": [OLLAMA, assistant("a")]}, None, "'images' beside its text"),
        ({"messages": [user([text("q") | {"image": "a.bmp"}])]}, MARKED, "'image' beside its text"),
        (saying("<video>q", videos=["a.mp4"]), MARKED, "'videos'.*filter"),
        (saying("<audio>q", audios=["a.wav"]), None, "'audios'.*filter"),
        (saying("<image>q", images=[ONE]), None, 'column="images", marker="<image>"'),
    ],
)
def test_what_nothing_would_read_is_refused_and_never_dropped(tmp_path, bad_record, slots, fix):
    for records in ([saying("q"), bad_record], as_parquet(tmp_path, [bad_record])):
        with pytest.raises(hg.SourceError, match=fix):
            chats(records, images=slots, bad="drop")


def test_a_column_that_is_empty_kept_or_left_out_is_no_lost_image(tmp_path):
    empty = [None, [], "", "[]", float("nan"), {"bytes": None, "path": None}]
    options = {"images": None, "special": "text"}
    assert len(chats([saying("<video>", image=each, videos=each) for each in empty])) == 6
    assert len(chats([saying("<image>", images=each) for each in empty], **options)) == 6

    records = [saying("<image>", images=None), saying("q", images=[ONE])]
    assert len(chats(as_parquet(tmp_path, records), **options)) == 2
    records = [saying("<image>", images=[ONE])]
    assert len(chats(as_parquet(tmp_path, records, columns=["messages"]), **options)) == 1
    assert len(chats(records, keep=["images"], **options)) == 1
    assert len(chats([record([ONE]) | {"image_url": "a.bmp"}])) == 1


@pytest.mark.parametrize("expand", ["<soft>" * 2, "<image><imgae>", "image", lambda h, w: "[IMG]"])
def test_an_expansion_that_would_be_ordinary_text_is_refused(expand):
    with pytest.raises(hg.ConfigError, match="own processor"):
        chats([record([ONE])], images=hg.ImageSlots(token="<image>", expand=expand), bad="drop")


def test_the_names_of_tiles_may_be_ordinary_text():
    slots = hg.ImageSlots(token="<image>", expand="<row_1_col_1><image>")
    assert shown(chats([record([ONE])], images=slots)[0]) == "<row_1_col_1>#-q[a]"


def test_pack_cannot_make_targets_of_image_tokens():
    with pytest.raises(hg.ConfigError, match='train_on="all"'):
        hg.Pack(chats([record([ONE])]), seq_len=64, mask=False)


def test_links_may_lead_to_where_the_data_file_does(tmp_path):
    names = ["a.bmp", "../blobs/a.bmp", "far.bmp"]
    in_folder(tmp_path / "blobs", [record([name]) for name in names], ONE)
    (tmp_path / "far.bmp").write_bytes(OTHER)
    (tmp_path / "snapshot").mkdir()
    for target in ("blobs/a.jsonl", "blobs/a.bmp", "far.bmp"):
        (tmp_path / "snapshot" / target.rpartition("/")[2]).symlink_to(f"../{target}")

    records = hg.sources.jsonl(tmp_path / "snapshot/a.jsonl")
    assert chats(records[:1])[0]["images"] == [ONE]
    with pytest.raises(hg.SourceError, match="not under"):
        chats(records[1:2])
    with pytest.raises(hg.SourceError, match=f"a link to {tmp_path}/far.bmp"):
        chats(records[2:])


def test_a_pair_may_repeat_its_prompt_with_or_without_the_image():
    def pair(prompt, question):
        sides = {"chosen": [question, assistant("a")], "rejected": [question, assistant("b")]}
        return {"prompt": prompt} | sides

    with_image = user([IMAGE | {"image": ONE}, text("q")])
    records = [pair("q", with_image), pair([with_image], user("q")), pair("q", user([text("q")]))]
    pairs = hg.sources.preferences(records, images=SLOTS, **OPTIONS)
    found = [(shown(each["rejected"]), each["images"]) for each in pairs]
    assert found == [("##q[b]", [ONE]), ("##q[b]", [ONE]), ("q[b]", [])]


def test_a_list_of_images_may_be_json_text(tmp_path):
    records = [record(names) | {"images": json.dumps(names)} for names in ([], ["a.bmp"] * 2)]
    source = chats(in_folder(tmp_path / "data", records, ONE))
    assert [each["images"] for each in source] == [[], [ONE, ONE]]
