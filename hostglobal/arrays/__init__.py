"""The converter: one batch, from each host's numpy arrays to global `jax.Array`s, and back.

To *lift* a batch is to hand each of this host's devices its piece of it, and to tell JAX that those
pieces belong to a larger array. To *lower* one is the reverse. Neither communicates, since each
host can work out from the mesh alone what every other host has.

Here two hosts lift `int32[4, 6]` each, with the partition `"batch"`, on a mesh whose axes are
`{"data": 4, "seq": 2}`. The global array is `int32[8, 6]`:

                columns 0-2   columns 3-5
    rows 0-1     device 0      device 1      host 0
    rows 2-3     device 2      device 3      host 0
    rows 4-5     device 4      device 5      host 1
    rows 6-7     device 6      device 7      host 1

The words that this package uses:

    host        One JAX process, numbered by `jax.process_index()`.
    leaf        One array of a batch. Its *path* is its name in errors, such as `batch["tokens"]`.
    partition   How the user wants a leaf divided: `"batch"`, a `PartitionSpec`, `"host"`...
    rule        A whole `partition=` argument, parsed. It gives each leaf a partition.
    split       The mesh axes that divide each dimension. Above, `(("data",), ("seq",))`.
    shard       One of the equal parts of *one dimension*, numbered in order. Above, the rows have
                4 shards and the columns have 2.
    block       What one device stores: one shard of every dimension. Above, 2 rows by 3 columns.
    region      A tuple of slices, which says where a block lies in an array.
    hold        A host holds a shard or a block if one of its devices stores it.
    share       All the shards of a dimension that one host holds. Above, host 1's share of the
                rows is shards 2 and 3.
    replicas    Hosts that have the same share of the rows, and so must supply the same ones.
    supply      A host supplies the numpy array that it passes in. The option `holds` says what
                that is: `"examples"` for whole rows, or `"blocks"` for only its share of each
                dimension. The two differ only if a later dimension is split across hosts.

A batch is lifted in these steps, which are also a good order in which to read the code:

    lift.py      the public functions
    lifter.py    flattens the batch, and finds the plan for its shapes or has one made
    plan/        works out the global shape, and each device's block, with no devices
    staging.py   copies a leaf into its blocks, and hands them to JAX
    stacking.py  lifts a batch as a stack of micro-batches

`lower.py` goes the other way, and `mesh.py` finds or builds the mesh. `placement/` has the other
ways in and out, some of which do communicate.
"""
