"""Encoded images cannot go to a device, which a loader says before its first step."""

import pytest

import hostglobal as hg
from tests.data.text.images.pictures import chats, picture, record
from tests.helpers import make_mesh


def test_images_that_are_to_be_lifted_are_refused_even_if_the_first_rows_have_none():
    records = [record([])] * 8 + [record([picture(3)])]
    rows = hg.Pack(chats(records), seq_len=256, max_segments=1)
    options = {"batch_size": 1, "mesh": make_mesh(data=1)}
    with pytest.raises(hg.PartitionError, match="Decode them in a transform"):
        hg.Loader(rows, **options)

    counted = rows.map(lambda row: row | {"images": len(row["images"])})
    assert sum(int(batch["images"][0]) for batch in hg.Loader(counted, **options)) == 1
    skipped = hg.Loader(rows, partition={"images": "skip", "*": "full"}, **options)
    assert len(list(skipped)) == 9
