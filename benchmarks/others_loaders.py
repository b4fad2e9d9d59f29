"""One job in each library that others.py compares, each written to do as well as it can.

The job is to read Parquet files of text, and give shuffled batches of packed GPT-2 tokens. Each
function runs on every host. It returns an iterator of batches, and a function that gives this
host's state. Libraries are imported late, since no one environment has them all.
"""

import contextlib
import dataclasses
import itertools
from pathlib import Path

import jax
import numpy as np

import hostglobal as hg

ROWS = 8  # of a global batch
LENGTH = 64
LANES = 4  # so 1, 2 and 4 hosts each get a whole number of them
EOS = 50256


@dataclasses.dataclass
class Job:
    corpus: Path
    tokenizer: Path  # a folder
    scratch: Path  # an empty folder that the hosts share
    seed: int = 0
    states: list | None = None  # of each host of the run to resume

    @property
    def files(self):
        return sorted(str(path) for path in self.corpus.iterdir())

    def noted(self, record):
        """Passes a record on to be tokenized, and notes its id, from any thread or process."""
        with open(self.scratch / "tokenized", "a") as file:
            print(record["id"], file=file)
        return record


def encoder(job):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(job.tokenizer / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):
        tokenizer = tokenizer.compile()
    return lambda record: [*tokenizer.encode(job.noted(record)["text"]).ids, EOS]


def hostglobal(job):
    def rows(files):
        texts = hg.sources.parquet(files).map(job.noted)
        documents = hg.sources.tokenized(
            texts, tokenizer=job.tokenizer, eos=EOS, special="text", bad="error"
        )
        return hg.Pack(documents, seq_len=LENGTH)

    hg.configure(cache=job.scratch / "cache")
    loader = hg.Loader(
        hg.Rolling(job.files, rows, files=2),
        batch_size=ROWS,
        mesh=hg.make_mesh({"data": -1}),
        shuffle=True,
        seed=job.seed,
        epochs=None,
    )
    if job.states:
        loader.set_state(job.states[0])
    return (batch["inputs"] for batch in loader), loader.get_state


def grain(job):
    """Each lane packs its own files, and `ElasticIterator` deals the lanes to the hosts."""
    import grain
    from grain import experimental

    encode = encoder(job)
    files = list(grain.MapDataset.source(job.files).shuffle(job.seed))

    def lane(number):
        in_order = [experimental.ParquetIterDataset(file) for file in files[number::LANES]]
        records = experimental.InterleaveIterDataset(in_order, cycle_length=1)
        records = experimental.WindowShuffleIterDataset(records, window_size=50, seed=job.seed)
        documents = records.map(lambda record: {"tokens": np.array(encode(record))})
        return experimental.ConcatThenSplitIterDataset(documents, length_struct={"tokens": LENGTH})

    lanes = grain.MapDataset.range(LANES).map(lane)
    rows = experimental.InterleaveIterDataset(lanes, cycle_length=LANES)
    shard = grain.sharding.ShardOptions(jax.process_index(), jax.process_count())
    batches = experimental.ElasticIterator(rows, ROWS, shard).base_iterator
    if job.states:
        by_lane = {number: state for states in job.states for number, state in states.items()}
        own_lanes = range(shard.shard_index, LANES, shard.shard_count)
        batches.set_shard_states({number: by_lane[number] for number in own_lanes})
    return (batch["tokens"] for batch in batches), batches.get_shard_states


def datasets(job):
    """Every host makes all the rows, and keeps its own."""
    import datasets.distributed

    encode = encoder(job)

    def pack(columns):
        records = [dict(zip(columns, values)) for values in zip(*columns.values())]
        tokens = list(itertools.chain.from_iterable(map(encode, records)))
        starts = range(0, len(tokens) - LENGTH + 1, LENGTH)
        return {"tokens": [tokens[start : start + LENGTH] for start in starts]}

    texts = datasets.IterableDataset.from_parquet(job.files, cache_dir=str(job.scratch))
    # Its state leaves out the buffer of a shuffle, so only the order of the files is shuffled.
    texts = texts.shuffle(seed=job.seed, buffer_size=1, max_buffer_input_shards=1)
    rows = texts.map(pack, batched=True, batch_size=50, remove_columns=["id", "text"])
    own_rows = datasets.distributed.split_dataset_by_node(
        rows, jax.process_index(), jax.process_count(), strategy="examples"
    )
    if job.states:
        own_rows.load_state_dict(job.states[-1])
    batches = own_rows.iter(ROWS // jax.process_count())
    return (np.array(batch["tokens"]) for batch in batches), own_rows.state_dict


def levanter_cache(job):
    """Tokenizes on host 0. Levanter's usual builder is for a cluster, and may look for a cloud."""
    from jax.experimental.multihost_utils import sync_global_devices
    from levanter.data.sharded_datasource import UrlDataSource
    from levanter.data.text.formats import TextLmDatasetFormat, preprocessor_for_format
    from levanter.store.cache import SerialCacheWriter, TreeCache
    from levanter.tokenizers import load_tokenizer

    processor = preprocessor_for_format(TextLmDatasetFormat(), load_tokenizer(str(job.tokenizer)))
    folder = str(job.scratch / "cache")

    def load():
        try:
            return TreeCache.load(folder, processor.output_exemplar)
        except FileNotFoundError:
            return None

    if jax.process_index() == 0:
        with SerialCacheWriter(folder, processor.output_exemplar) as writer:
            for file in job.files:
                records = [job.noted(record) for record in UrlDataSource([file])]
                writer.write_batch(processor(records))
                assert load() is None, "it can now start on a part of the corpus"
    sync_global_devices("tokenized")
    return load()


def levanter(job):
    import haliax
    from levanter.data.loader import DataLoader
    from levanter.data.text.datasets import TokenSeqDataset

    rows = TokenSeqDataset(levanter_cache(job), LENGTH).shuffle(jax.random.PRNGKey(job.seed))
    mesh = hg.make_mesh({"data": -1})
    step = job.states[0] if job.states else 0

    def batches():
        nonlocal step
        with haliax.partitioning.set_mesh(mesh):
            loader = DataLoader(rows, ROWS, mesh=mesh, axis_resources={"batch": "data"})
            iterator = loader.iter_from_step(step)
        # Its thread calls JAX, which would abort a process that is ending.
        with contextlib.closing(iterator):
            for batch in iterator:
                step += 1
                yield batch["input_ids"]

    return batches(), lambda: step


def zephon(job):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    texts = Dataset.from_path("text", str(job.corpus))
    work = StaticMixtureWorkSource(
        [texts], {"text": 1.0}, seed=job.seed, shuffle_within_shard=True, chunk_size=64
    )
    pipeline = (
        Pipeline(work)
        .map_transform(job.noted)
        .tokenize(tokenizer_id=str(job.tokenizer), field="text", special_tokens="eos")
        .pack_flat(LENGTH, algorithm="wrap")
        .batch(ROWS // LANES)
        .options(
            canonical_replicas=LANES,
            world_size=jax.process_count(),
            global_rank=jax.process_index(),
            aggregate_dir=str(job.scratch / "states"),
            auto_validation="off",
        )
    )
    if job.states:
        pipeline.restore(job.states[0])

    def batches():
        """A step takes one of Zephon's batches from each of this host's lanes."""
        pieces = (piece.to_training(dtype=np.int32)["input_ids"] for piece in pipeline)
        while True:
            yield np.concatenate(list(itertools.islice(pieces, LANES // jax.process_count())))

    return batches(), pipeline.checkpoint


LOADERS = {loader.__name__: loader for loader in (hostglobal, grain, datasets, levanter, zephon)}
