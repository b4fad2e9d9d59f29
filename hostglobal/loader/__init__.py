"""The loader: global batches that depend on the source and the seed alone.

A loader's stream is a pure function from a *position* to an example. So every host works out the
same order, reads only its own rows of it, and needs little more than a position to go on later.

Start at loader.py, which checks the arguments and puts these pieces together:

What the stream is, with no mesh and no threads
    mix.py, weights.py   `Mix`. A bare source becomes a mix of one there, so the rest sees parts.
    parts.py             Opens each part, and refuses an order that would not fit in memory.
    part_views.py        What a loader may put around a part: blocks, or a label.
    mix_checks.py        Refuses parts that do not belong together.
    alike.py, trials.py  Try the parts' examples and the user's transform, before step 0.
    spec.py, budget.py   `StreamSpec`: the example at each position, and the positions of each step.
    order/               The arithmetic behind that.

How one host reads a step
    host_rows.py         Which rows of each step are this host's.
    read_ahead.py        Starts on the reads of the coming steps.
    traffic.py           Counts the bytes that are fetched, for `stats`.
    read.py              Fetches, decodes and transforms (processing.py), and stacks (collate.py).
                         workers/ shares that work out.
    feed.py              `LoaderFeed`, which hands those rows to a `Stream` (in stream/). The stream
                         prefetches, agrees with the other hosts, and lifts.

How a run is changed, and goes on
    steering/            `set_weights`, `skip`, `exclude` and `seen`. excluded_rows.py serves it.
    state.py             Writes a state: a position, and a fingerprint of what leads up to it.
                         sampled_leaves.py tells apart sources that have no fingerprint.
    restoring.py         Reads one. It names the modules that help it.

What is built on a loader: explaining/ and results/.

These words are used throughout. order/__init__.py has an example, and the words of its own.

step      The number of a global batch, from 0.
row       Where an example is in its global batch.
position  How many examples the stream has given before this one, over all parts and epochs.
part      One of the datasets that take turns. The one part of a bare source has the name None.
count     How many examples one part has given, over all its epochs.
epoch     One pass over a part. Each part has epochs of its own.
index     Where an example lies in its part's dataset.
stage     A range of positions with one set of weights.
cap       The count at which a part's `max_epochs` stops it. From then on it *rests*.
block     Consecutive examples that are read together, such as a row group.
lane      Under `Blocks`, one of the runs of blocks that a batch draws on side by side.
bucket    Under a `Budget`, the examples that are padded to one length.
share     The rows of a global batch that one host reads.
slot      A row's number within its host's share.
lost row  One that became padding under `skip_bad`. Its *fate* is a sentence that says why. The
          *real* rows are all but those that pad the stream's last batch.
"""
