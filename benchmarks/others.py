"""Checks what the README says of other libraries: python -m benchmarks.others

Each line says whether the first global batch has the same rows on one host and on two.
"""

import os
import tempfile

import numpy as np

ROWS = 8
COUNT = 64

# Each of these gives one host's rows of the first batch.


def grain_shuffled(host, hosts):
    import grain

    shard = grain.sharding.ShardOptions(host, hosts)
    shuffled = grain.MapDataset.range(COUNT).shuffle(seed=0)
    return next(grain.experimental.ElasticIterator(shuffled, ROWS, shard)).tolist()


def grain_packed(host, hosts):
    import grain

    documents = grain.MapDataset.range(COUNT).map(lambda n: {"x": np.full(1 + n % 7, n)})
    own = documents.shuffle(seed=0)[host::hosts].to_iter_dataset()
    rows = grain.experimental.ConcatThenSplitIterDataset(own, length_struct={"x": 8})
    return next(iter(rows.batch(ROWS // hosts)))["x"].tolist()


def datasets_streamed(host, hosts):
    import datasets.distributed

    stream = datasets.Dataset.from_dict({"x": range(COUNT)}).to_iterable_dataset(num_shards=4)
    own = datasets.distributed.split_dataset_by_node(stream.shuffle(seed=0), host, hosts)
    return next(own.iter(ROWS // hosts))["x"]


def datasets_copied(host, hosts):
    import datasets

    shuffled = datasets.Dataset.from_dict({"x": range(COUNT)}).shuffle(seed=0)
    return shuffled.shard(hosts, host, contiguous=False)[: ROWS // hosts]["x"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["HF_HOME"] = home
        for rows_of in (grain_shuffled, grain_packed, datasets_streamed, datasets_copied):
            on_one = rows_of(host=0, hosts=1)
            on_two = rows_of(host=0, hosts=2) + rows_of(host=1, hosts=2)
            is_same = sorted(on_one) == sorted(on_two)
            print(f"{rows_of.__name__}: {'the same' if is_same else 'different'}")
