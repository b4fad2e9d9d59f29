"""The order of `Blocks`, with no I/O: what many hosts would fetch, and how well it mixes."""

import numpy as np

from hostglobal.loader.order.positions import BlockOrder, Order


def batches(order, size, steps):
    positions = order.positions_of(size * np.arange(steps), size, np.arange(size))
    return order.locate(positions.ravel()).indices.reshape(steps, size)


def many_hosts(hosts=1024, size=8192):
    rows = np.random.default_rng(0).integers(32, 96, 32 * hosts)
    indices = batches(BlockOrder([rows], [0], 4 * hosts), size, rows.sum() // size)
    blocks = np.cumsum(rows).searchsorted(indices, side="right")
    fetched = sum(rows[np.unique(own)].sum() for own in np.split(blocks, hosts, axis=1))
    work = "4,096 lanes on 1,024 simulated hosts, 8 blocks to a lane"
    return {"work": work, "fetched ÷ size": fetched / rows.sum()}


def quality(blocks=4096, rows=1024, size=1024, classes=64):
    """The variance of a class's count in a batch, over that of independent draws."""
    labels = {"sorted": np.arange(blocks * rows) * classes // (blocks * rows)}
    labels["shuffled"] = np.random.default_rng(0).permutation(labels["sorted"])
    orders = {"shuffle=True": Order([blocks * rows], [0])}
    for lanes in (16, 256, 1024):
        orders[f"{lanes} lanes"] = BlockOrder([np.full(blocks, rows)], [0], lanes)
    for name, order in orders.items():
        indices, found = batches(order, size, 1024), {"work": name}
        for written, label in labels.items():
            counts = np.array([np.bincount(row, minlength=classes) for row in label[indices]])
            found[f"variance, written {written}"] = counts.var() * classes**2 / size / (classes - 1)
        yield found
