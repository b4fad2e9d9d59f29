"""Finds each cell of the README's comparison by a run, on 1, 2 and 4 real hosts.

`make compare` runs it for all libraries. others_loaders.py has the job as each one does it.
"""

import argparse
import dataclasses
import itertools
import tempfile
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pyarrow.parquet

import hostglobal as hg
from benchmarks.others_loaders import LENGTH, LOADERS, ROWS, Job

FILES = 32
DOCUMENTS = 500  # in each file
STEPS = 12
SAVED_AFTER = 5  # steps


def write_corpus(folder):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(FILES):
        ids = range(number * DOCUMENTS, (number + 1) * DOCUMENTS)
        texts = [" ".join(map(str, rng.integers(1000, size=rng.integers(5, 60)))) for _ in ids]
        table = pyarrow.table({"id": ids, "text": texts})
        pyarrow.parquet.write_table(table, folder / f"{number:02}.parquet", row_group_size=100)


def own_rows(batch):
    if isinstance(batch, jax.Array):
        batch = hg.global_to_host_array(batch)
    return [tuple(row) for row in batch.tolist()]


def in_new_folder(job, name, **changes):
    scratch = job.scratch / name
    scratch.mkdir(parents=True, exist_ok=True)
    return dataclasses.replace(job, scratch=scratch, **changes)


def notices_another_seed(loader, job):
    batches, _ = loader(in_new_folder(job, "seeds", seed=jax.process_index()))
    try:
        list(itertools.islice(batches, STEPS))
    except Exception as error:
        return f"yes ({type(error).__name__})"
    return "no"


def on_host(library, job, states):
    """One host's report on a run from the start, and on what else this number of hosts is for."""
    loader = LOADERS[library]
    fresh = in_new_folder(job, "fresh")
    batches, get_state = loader(fresh)

    first = next(batches)
    report = {"is global": isinstance(first, jax.Array) and len(first) == ROWS}
    report["tokenized"] = len(set((fresh.scratch / "tokenized").read_text().split()))

    report["steps"] = [own_rows(first)]
    for step in range(1, STEPS):
        if step == SAVED_AFTER:
            report["state"] = get_state()
        report["steps"].append(own_rows(next(batches)))

    if jax.process_count() == 2:
        report["notices"] = notices_another_seed(loader, job)
    if states:
        batches, _ = loader(in_new_folder(job, "resumed", states=states))
        report["resumed"] = [own_rows(next(batches)) for _ in range(SAVED_AFTER, STEPS)]
    return report


def global_steps(reports, key):
    """The rows of all hosts in each step. Their order within a step does not matter to a loss."""
    by_step = zip(*(report[key] for report in reports))
    steps = [sorted(itertools.chain.from_iterable(by_host)) for by_host in by_step]
    assert all(np.shape(rows) == (ROWS, LENGTH) and len(set(rows)) == ROWS for rows in steps)
    return steps


def cells(library, job):
    def run(hosts, states=None):
        args = (library, in_new_folder(job, f"{library}-{hosts}"), states)
        return hg.testing.run_hosts(on_host, hosts=hosts, args=args)

    on_two = run(2)
    states = [report["state"] for report in on_two]
    on_one = run(1, states)
    on_four = run(4, states)

    steps = global_steps(on_two, "steps")
    others = (on_one, on_four)
    are_same = [global_steps(reports, "steps") == steps for reports in others]
    resume = [global_steps(reports, "resumed") == steps[SAVED_AFTER:] for reports in others]
    return {
        "gives global arrays": on_two[0]["is global"],
        "raises if a host has another seed": on_two[0]["notices"],
        "has the rows of 2 hosts on 1 and on 4": are_same,
        "resumes 2 hosts' state on 1 and on 4": resume,
        "tokenized by the first batch": f"{on_one[0]['tokenized'] / (FILES * DOCUMENTS):.0%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+", choices=LOADERS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = Job(corpus=folder / "corpus", tokenizer=folder / "tokenizer", scratch=folder)
        write_corpus(job.corpus)
        for file in ("config.json", "tokenizer_config.json", "tokenizer.json"):
            huggingface_hub.hf_hub_download("openai-community/gpt2", file, local_dir=job.tokenizer)
        for library in args.libraries:
            for question, answer in cells(library, job).items():
                print(f"{library}: {question}: {answer}", flush=True)


if __name__ == "__main__":
    main()
