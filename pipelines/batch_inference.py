"""One host reads a stream that cannot be sharded, and scatters it. Each writes its own results.

hostglobal launch --hosts 2 --devices 2 pipelines/batch_inference.py out/predictions
"""

import argparse
import itertools
from pathlib import Path

import jax
import numpy as np
from sklearn.datasets import load_digits

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/batch_inference.yaml"


def batches_of(stream, size):
    """Batches of one shape, with each row's id, and whether it is real."""
    numbered = enumerate(stream)
    while rows := list(itertools.islice(numbered, size)):
        ids, images = zip(*rows, *rows[:1] * (size - len(rows)))
        yield {"id": np.array(ids), "image": np.array(images), "valid": np.arange(size) < len(rows)}


@jax.jit
def predict(centroids, images):
    return ((images[:, None] - centroids) ** 2).sum(-1).argmin(-1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for a CSV file from each host")
    folder = parser.parse_args().folder
    if not jax.distributed.is_initialized():
        jax.distributed.initialize()
    config, host = hg.load_config(CONFIG), jax.process_index()
    jax.set_mesh(config.mesh)

    model, batches = None, iter(())
    if host == 0:  # only this host has the model and the stream
        images, labels = load_digits(return_X_y=True)
        model = np.stack([images[labels == digit].mean(0) for digit in range(10)])
        batches = batches_of(iter(images), config.batch_size)
    centroids = hg.scatter_from_host(model, partition="replicated")

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"host-{host}.csv").open("w") as out:
        # None from host 0 ends the loop everywhere.
        while batch := hg.scatter_from_host(next(batches, None), partition=config.partition):
            results = batch["id"], predict(centroids, batch["image"])
            ids, guesses = hg.own_rows(results, batch["valid"])
            out.writelines(f"{i},{guess}\n" for i, guess in zip(ids, guesses))
    if host == 0:
        print(f"The predictions are in {folder}")


if __name__ == "__main__":
    main()
