"""Classifies every image, and writes each prediction once, however often the job is killed.

hostglobal launch --hosts 2 --devices 2 pipelines/batch_inference.py out/predictions

Run it again, on any number of hosts, and it goes on from its last commit.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from sklearn.datasets import load_digits

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/batch_inference.yaml"


@jax.jit
def predict(centroids, images):
    """The digit whose mean image is the nearest to each of these."""
    distances = ((images[:, None] - centroids) ** 2).sum(-1)
    return distances.argmin(-1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="for Parquet files; a folder that hosts share, or a URL")
    folder = parser.parse_args().folder

    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    is_leader = jax.process_index() == 0
    config = hg.load_config(CONFIG)
    jax.set_mesh(config.mesh)

    images, labels = load_digits(return_X_y=True)
    model = None
    if is_leader:  # only this host has the model, as if it alone had read a checkpoint
        model = np.stack([images[labels == digit].mean(0) for digit in range(10)])
    centroids = hg.scatter_from_host(model, partition="replicated")

    source = {"id": np.arange(len(images)), "image": images}
    loader = config.loader(source=source, with_valid=True)
    with hg.Results(folder, loader, every=5, version="centroids") as results:
        for batch, _ in results:  # `write` leaves out the rows that pad the last batch
            results.write({"id": batch["id"], "guess": predict(centroids, batch["image"])})
    if is_leader:
        print(f"{results.summary['rows']} predictions are in {folder}")


if __name__ == "__main__":
    main()
