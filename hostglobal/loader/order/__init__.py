"""Which example a stream has at each position. It is all arithmetic, in numpy, with no I/O.

Nothing here is stepped through. Any position is worked out on its own, so each host locates only
its own rows, and a saved state needs little more than one number. Saved states therefore rely on
every result of this package, and none may change.

An example is found in four moves:

    step, row  ->  position  ->  part, count  ->  epoch, place  ->  index
        schedule.py        mix.py            positions.py     positions.py, blocks.py

Say that batches have 4 rows, and two parts of 3 examples each take turns. Row 0 of step 2 is then
position 8. That is a turn of part 0, whose count is 4 by then: epoch 1, place 1. Without a shuffle
its index is 1 too, and with one it is whatever that epoch's permutation has at place 1.

The words, as this package uses them:

step      The number of a global batch.
row       Where an example is in its global batch.
position  How many examples the stream has given before this one, over all parts and epochs.
part      One of the sources of a mix, by its number. A bare source is part 0.
count     How many examples one part has given, over all its epochs.
epoch     One pass over a part. Each part has epochs of its own.
place     How many examples a part has given within its present epoch.
index     Where an example lies in its part's dataset.

For a mix (mix.py and interleaving.py):

stage     A range of positions with one set of weights.
cap       The count at which a part stops giving examples. From then on it *rests*.
stretch   As much of a stage as has the same parts, so a cap begins a new one.
due       The count that the weights ask of a part, before rounding.
debt      A part's due, less its count.
origin    The position from which all is laid out. It is 0 unless a run's data has changed.

For `Blocks` (blocks.py) and `Budget` (budget.py):

block     Consecutive examples that are read together, such as a row group.
lane      One of the equal pieces into which an epoch's shuffled blocks are cut.
bucket    The examples that are padded to one length.
rank      An example's number among those of its part that are in its bucket.
"""
