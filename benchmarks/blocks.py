"""The order of `Blocks`, with no I/O: what many hosts would fetch, and how well it mixes."""

import numpy as np

from hostglobal.loader.order.positions import BlockOrder, Order


def batches(order, size, steps):
    """The indices in the first batches, with the shape (steps, size)."""
    positions = order.positions_of(size * np.arange(steps), size, np.arange(size))
    return order.locate(positions.ravel()).indices.reshape(steps, size)


def many_hosts(hosts=1024, size=8192):
    """How much of the data all hosts fetch in an epoch, if each fetches whole blocks."""
    block_rows = np.random.default_rng(0).integers(32, 96, 32 * hosts)
    order = BlockOrder([block_rows], keys=[0], lanes=4 * hosts)
    indices = batches(order, size, steps=block_rows.sum() // size)
    blocks = np.cumsum(block_rows).searchsorted(indices, side="right")
    fetched = 0
    for host_blocks in np.split(blocks, hosts, axis=1):
        fetched += block_rows[np.unique(host_blocks)].sum()
    work = "4,096 lanes on 1,024 simulated hosts, 8 blocks to a lane"
    return {"work": work, "fetched ÷ size": fetched / block_rows.sum()}


def quality(blocks=4096, rows=1024, size=1024, classes=64):
    """The variance of a class's count in a batch, over that of independent draws."""
    examples = blocks * rows
    sorted_labels = np.arange(examples) * classes // examples
    shuffled_labels = np.random.default_rng(0).permutation(sorted_labels)
    orders = {"shuffle=True": Order([examples], keys=[0])}
    for lanes in (16, 256, 1024):
        orders[f"{lanes} lanes"] = BlockOrder([np.full(blocks, rows)], keys=[0], lanes=lanes)

    for name, order in orders.items():
        indices = batches(order, size, steps=1024)
        figure = {"work": name}
        for written, labels in (("sorted", sorted_labels), ("shuffled", shuffled_labels)):
            counts = np.array([np.bincount(batch, minlength=classes) for batch in labels[indices]])
            ratio = counts.var() * classes**2 / size / (classes - 1)
            figure[f"variance, written {written}"] = ratio
        yield figure
