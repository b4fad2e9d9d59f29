"""Works out who holds what, from a partition and a grid of host numbers.

Nothing here touches a device or a leaf's values. So a plan for thousands of hosts can be made and
tested on one machine, and every host reaches the same answer without asking the others. The words
(shard, share, block, split...) are explained in `hostglobal/arrays/__init__.py`.

    partitions.py   from one leaf's partition to the mesh axes on each of its dimensions
    rules.py        from a `partition=` argument to the partition of each leaf
    grid.py         from mesh axes to the shards that each host holds
    rows.py         from shards to the rows of the global batch that a host supplies
    leaves.py       from all of those and a leaf's shape, to a block for each device
    cutting.py      from those blocks to the parts of a lazy example that a host must read
    host_shard.py   tells a user which rows or blocks a host supplies

`layout.py` shapes a mesh from the sizes of its axes. `skeleton.py` and `keys.py` describe and reach
into the tree of a batch.
"""
