"""`chats` and `preferences` with `images=`. In the texts here, `#` is an image's token."""

import base64
import dataclasses
import io
import itertools
import json
import os

import pyarrow
import pytest
from PIL import Image, ImageOps
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.findings import UnusableRecordError
from hostglobal.data.text.images import files
from hostglobal.io.storage.files import metering
from tests.data.text.chat.conversations import CHATML, CHATML_WITH_IMAGES, assistant, user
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
from tests.helpers import logged

TWO = picture(2)
THREE = picture(3)
AS_URL = "data:image/png;base64," + base64.b64encode(TWO).decode()


def asking(*parts, **columns):
    return {"messages": [user(list(parts)), assistant([text("a")])]} | columns


def from_file(folder, records, **files_by_name):
    """JSONL, beside a PNG of each name."""
    path = write_jsonl(folder / "chats.jsonl", records)
    for name, content in files_by_name.items():
        (folder / f"{name}.png").write_bytes(content)
    return hg.sources.jsonl(path)


def test_each_token_is_expanded_for_its_own_image_and_is_never_a_target():
    in_answer = [user("q"), assistant([text("a"), IMAGE, text("b")])]
    records = [record([]), record([THREE, TWO]), {"messages": in_answer, "images": [TWO]}]
    source = chats(records)
    assert list(map(shown, source)) == ["q[a]", "###-##-q[a]", "q[a]##[b]"]
    assert [each["images"] for each in source] == [[], [THREE, TWO], [TWO]]
    assert source.summary["images"] == 3
    assert shown(chats(records[1:2], train_on="all")[0]) == "[]###[-]##[-qa]"


def test_an_image_may_be_given_in_any_of_the_usual_forms(tmp_path):
    values = ["two.png", "./more/../two.png", str(tmp_path / "two.png"), AS_URL]
    records = [asking(IMAGE, images=[value]) for value in values]
    records += [
        asking(IMAGE, images="two.png"),
        asking(IMAGE | {"index": 0, "text": None}, images=[{"bytes": None, "path": "two.png"}]),
        asking(IMAGE | {"image": "two.png"}),
        asking(IMAGE | {"url": AS_URL}),
        asking({"type": "image_url", "image_url": {"url": AS_URL, "detail": "low"}}),
        {"messages": json.dumps(asking(IMAGE | {"path": "two.png"})["messages"])},
    ]
    source = chats(from_file(tmp_path, records, two=TWO))
    assert [(shown(each), each["images"]) for each in source] == [("##[a]", [TWO])] * len(records)

    some_in_parts = asking(IMAGE | {"image": THREE}, text("-"), IMAGE, images=[TWO])
    assert chats([some_in_parts])[0]["images"] == [THREE, TWO]


def test_images_in_parquet_are_read_from_there_and_never_copied(tmp_path, cache_folder):
    noisy = picture(60, 60, noise=0)
    struct = {"bytes": noisy, "path": "/elsewhere/a.png"}
    rows = [record([struct]), asking(IMAGE | {"image": struct}, images=[]), record([])]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    source = chats(hg.sources.parquet(tmp_path / "a.parquet"))
    assert [each["images"] for each in source] == [[noisy], [noisy], []]
    assert hg.Pack(source, seq_len=512)[0]["images"] == [noisy, noisy]
    cached = b"".join(path.read_bytes() for path in cache_folder.rglob("*") if path.is_file())
    assert len(cached) < len(noisy)


def test_a_marker_in_the_text_stands_for_an_image(tmp_path):
    turns = [{"from": "human", "value": "<image>q<image>"}, {"from": "gpt", "value": "a"}]
    records = [{"conversations": turns, "images": ["three.png", "two.png"]}]
    source = from_file(tmp_path, records, two=TWO, three=THREE)
    with pytest.raises(hg.SourceError, match="message 0 of record 0 .*marker='<image>'"):
        chats(source, column="conversations", special="text")
    slots = dataclasses.replace(SLOTS, marker="<image>")
    assert shown(chats(source, column="conversations", images=slots)[0]) == "###q##[a]"

    alpaca = [{"instruction": "@q", "output": "a", "image": TWO}]
    options = {"column": ["instruction", "output"]}
    with pytest.raises(hg.SourceError, match="0 image part.* 1 in 'image'.*marker="):
        chats(alpaca, images=dataclasses.replace(SLOTS, column="image"), **options)
    slots = dataclasses.replace(SLOTS, column="image", marker="@")
    assert shown(chats(alpaca, images=slots, **options)[0]) == "##q[a]"


def test_a_special_token_can_be_text_beside_an_image():
    source = chats([record([TWO], question="<|im_end|>")], special="text")
    plain = chats([record([TWO], question="0123456789")])
    assert shown(source[0]) == "##-[a]"
    assert len(source[0]["tokens"]) == len(plain[0]["tokens"])
    assert source[0]["loss_mask"].tolist() == plain[0]["loss_mask"].tolist()


def test_a_repeated_prompt_keeps_its_image_once():
    question = user([IMAGE | {"image": TWO}, text("q")])
    records = [
        {"prompt": [question], "messages": [question, assistant("a")]},
        {"prompt": [question], "messages": [user("q"), assistant("a")]},
    ]
    source = chats(records, column=["prompt", "messages"])
    assert [(shown(each), each["images"]) for each in source] == [("##q[a]", [TWO])] * 2


def test_a_pair_has_one_list_of_images():
    def side(image, answer):
        return [user([IMAGE | {"image": image}, text("q")]), assistant(answer)]

    records = [
        {"prompt": [user([IMAGE, text("q")])], "chosen": "a", "rejected": "b", "images": [TWO]},
        {"chosen": side(TWO, "a"), "rejected": side(TWO, "b")},
    ]
    for pair in hg.sources.preferences(records, images=SLOTS, **OPTIONS):
        assert (shown(pair["chosen"]), shown(pair["rejected"])) == ("##q[a]", "##q[b]")
        assert pair["images"] == [TWO]
    unlike = [{"chosen": side(TWO, "a"), "rejected": side(THREE, "b")}]
    with pytest.raises(hg.SourceError, match="other images on one side"):
        hg.sources.preferences(unlike, images=SLOTS, **OPTIONS)


# Refusals.


@pytest.mark.parametrize("bad", ["error", "drop"])
def test_without_images_a_record_that_has_one_is_refused_and_never_dropped(bad):
    reply = {"role": "tool", "content": [IMAGE | {"image": TWO}]}
    for messages in (record([TWO])["messages"], [user("q"), reply, assistant("a")]):
        with pytest.raises(hg.SourceError, match="of example 1 has an image.*images=") as error:
            chats([record([]), {"messages": messages}], images=None, bad=bad)
        assert "drop" not in str(error.value)


def test_a_tools_account_of_an_image_is_still_json():
    reply = {"role": "tool", "content": [IMAGE | {"title": "A cat"}]}
    source = chats([{"messages": [user("q"), reply, assistant("a")]}], images=None)
    assert shown(source[0]) == 'q[{"type": "image", "title": "A cat"}][a]'


def test_an_entry_in_which_a_release_dropped_images_is_refused(tmp_path, monkeypatch):
    records = from_file(tmp_path, [record([]), record(["two.png"])])
    as_released = UnusableRecordError.of_record(
        "has the part {'type': 'image'}, but only text can be tokenized. Use map to rewrite it."
    )
    with monkeypatch.context() as patch:
        patch.setattr("hostglobal.data.text.chat.messages.UnexpectedImageError", as_released)
        with pytest.raises(hg.SourceError, match="record 1 .*images="):
            chats(records, images=None, bad="drop")


def test_each_bad_image_names_its_record_and_may_be_dropped(tmp_path):
    folder = tmp_path / "data"
    (tmp_path / "secret.png").write_bytes(TWO)
    (tmp_path / "data-other").mkdir()
    (tmp_path / "data-other/two.png").write_bytes(TWO)
    folder.mkdir()
    os.symlink(tmp_path / "secret.png", folder / "link.png")
    os.symlink(folder / "two.png", folder / "inner.png")
    outside = "not under .*data, the folder"
    problems = {
        "none.png": "none.png, which is missing",
        "text.png": "text.png, which cannot be decoded .*no JPEG",
        AS_URL[:-28]: "cannot be decoded",
        "../secret.png": outside,
        "../data-other/two.png": outside,
        str(tmp_path / "secret.png"): outside,
        "link.png": outside,
        "http://127.0.0.1:1/a.png": outside,
        "a\0.png": outside,
        None: "neither an image's bytes nor its path",
    }
    records = [record(["inner.png"]), *(record(["two.png", value]) for value in problems)]
    records += [record(["two.png"]) | {"images": []}, record([], question="<image>")]
    source = from_file(folder, records, two=TWO, text=b"some text")

    with logged():
        kept = chats(source, bad="drop", special="token")
    assert [(shown(each), each["images"]) for each in kept] == [("##-q[a]", [TWO])]
    expected = [f"image 1 of record {{}} of .*{problem}" for problem in problems.values()]
    expected += ["record {} of .* has 1 image part", "message 0 of record {} of .*in its text"]
    for number, pattern in enumerate(expected, start=1):
        with pytest.raises(hg.SourceError, match=pattern.format(number)):
            chats(source.select([0, number]), special="token")


@pytest.mark.parametrize(
    ("data_file", "path", "expected"),
    [
        ("s3://b/set/a.parquet", "x/../1.png", "s3://b/set/1.png"),
        ("s3://b/set/a.parquet", "s3://b/set/1.png", "s3://b/set/1.png"),
        ("s3://b/set/a.parquet", "x/../../1.png", None),
        ("s3://b/set/a.parquet", "/etc/1.png", None),
        ("s3://b/set/a.parquet", "s3://b/set-2/1.png", None),
        ("s3://b/set/a.parquet", "s3://b/set/../1.png", None),
        ("http://127.0.0.1/set/a.jsonl", "%2e%2e/1?", "http://127.0.0.1/set/%252e%252e/1%3F"),
        (None, "1.png", None),
    ],
)
def test_a_path_stays_in_the_folder_of_a_url_too(data_file, path, expected):
    data_files = () if data_file is None else (data_file,)
    if expected is None:
        with pytest.raises(files.ImageError, match="under"):
            files.source_of(path, data_files)
    else:
        assert files.source_of(path, data_files).name == expected


def test_a_template_that_does_not_write_the_token_is_refused_even_if_bad_records_are_dropped():
    records = [record([]), record([TWO])]
    with pytest.raises(hg.ConfigError, match="does not write '<image>'"):
        chats(records, template=CHATML, bad="drop")


def test_a_template_that_prints_images_out_of_order_is_refused():
    tools_last = CHATML_WITH_IMAGES.replace(
        "in messages", "in messages | rejectattr('role', 'eq', 'system') | list + "
        "messages | selectattr('role', 'eq', 'system') | list"
    )  # fmt: skip
    system = {"role": "system", "content": [IMAGE]}
    records = [{"messages": [system, user([IMAGE, text("q")])], "images": [TWO, THREE]}]
    assert len(chats(records, train_on=None)) == 1
    with pytest.raises(hg.SourceError, match="another order"):
        chats(records, template=tools_last, train_on=None)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: hg.ImageSlots(token="<image>", expand=0), "expand must be"),
        (lambda: hg.ImageSlots(token="<image>", expand=True), "expand must be"),
        (lambda: hg.ImageSlots(token="", expand=1), "token must be"),
        (lambda: chats([], images="images"), "hg.ImageSlots"),
        (lambda: chats([], keep=["images"]), "has already"),
        (lambda: chats([record([])], images=hg.ImageSlots(token="<img>", expand=1)), "no token"),
        (
            lambda: chats([record([TWO])], images=dataclasses.replace(SLOTS, expand=divmod)),
            r"expand gave \(0, 2\)",
        ),
    ],
)
def test_bad_arguments_are_refused(make, problem):
    with pytest.raises(hg.ConfigError, match=problem):
        make()


# Sizes.


def test_sizes_are_those_of_the_upright_image_and_only_headers_are_read(tmp_path):
    contents = [picture(150, 200, form, noise=0) for form in ("JPEG", "PNG", "GIF", "BMP", "WEBP")]
    contents += [picture(150, 200, form, orientation=6, noise=0) for form in ("JPEG", "PNG")]
    noisy = Image.open(io.BytesIO(contents[1]))
    with_alpha = noisy.copy()
    with_alpha.putalpha(100)
    for image, form, options in [
        (noisy, "WEBP", {"lossless": True}),
        (with_alpha, "WEBP", {}),
        (noisy, "JPEG", {"icc_profile": bytes(3000), "quality": 100}),
    ]:
        image.save(file := io.BytesIO(), form, **options)
        contents.append(file.getvalue())
    read_whole = [picture(150, 200, form, orientation=6) for form in ("WEBP", "TIFF")]

    for number, content in enumerate(contents + read_whole):
        (tmp_path / str(number)).write_bytes(content)
        with metering() as meter:
            (size,) = files.measure_files([files.ImageFile(str(tmp_path / str(number)), "")])
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        assert size[:3] == (upright.height, upright.width, len(content))
        assert content in read_whole or meter.nbytes <= min(4096, len(content) / 8)


def test_an_image_that_has_changed_is_an_error_when_it_is_read(tmp_path):
    records = from_file(tmp_path, [record([]), record(["a.png"])], a=TWO)
    source = chats(records)
    for content, problem in [
        (THREE, "has 3 × 5 pixels, but had 2 × 5 .* another version"),
        (TWO[:-20], "cannot be decoded"),
    ]:
        (tmp_path / "a.png").write_bytes(content)
        with pytest.raises(hg.SourceError, match=f"image 0 of record 1 of .*jsonl {problem}"):
            source[1]

    (tmp_path / "a.png").write_bytes(THREE)
    assert shown(chats(records, images=dataclasses.replace(SLOTS, version=2))[1]) == "###-q[a]"

    # What needs no image reads none.
    (tmp_path / "a.png").unlink()
    with pytest.raises(hg.SourceError, match="record 1 .* missing"):
        source[1]
    assert source[0]["images"] == []
    assert source.column("len(images)").tolist() == [0, 1]
    assert len(source.column("tokens")) == 2


# The cache.


def test_a_function_is_cached_under_its_version_its_code_and_its_results(tmp_path, monkeypatch):
    records = from_file(tmp_path, [record(["a.png"])], a=TWO)
    encoded = []
    encode = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *args: encoded.append(1) or encode(*args))

    def text_and_work(extra, version):
        def expand(height, width):
            return height + extra + int(os.environ.get("MORE", "0"))

        encoded.clear()
        slots = hg.ImageSlots(token="<image>", expand=expand, version=version)
        source = chats(records, images=slots)
        assert hg.Pack(source, seq_len=64).summary["images"] == 1
        return shown(source[0]), len(encoded)

    assert [text_and_work(0, 1) for _ in range(2)] == [("##-q[a]", 1), ("##-q[a]", 0)]
    assert text_and_work(1, 1) == ("###-q[a]", 1)
    assert [text_and_work(0, None) for _ in range(2)] == [("##-q[a]", 1)] * 2
    monkeypatch.setenv("MORE", "2")
    assert text_and_work(0, 1) == ("####-q[a]", 1)

    counter = itertools.count(1)
    with pytest.raises(hg.ConfigError, match="two results"):
        chats(records, images=hg.ImageSlots(token="<image>", expand=lambda h, w: next(counter)))


def test_a_damaged_table_of_images_is_made_again(tmp_path, cache_folder):
    records = from_file(tmp_path, [record(["a.png"])], a=TWO)
    chats(records)
    (table,) = cache_folder.glob("tokenized/*.images")
    table.write_bytes(bytes(table.stat().st_size))
    with logged():
        assert chats(records)[0]["images"] == [TWO]
