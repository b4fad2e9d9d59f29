"""Streams of global batches, on which hosts agree step by step.

A batch goes through these modules in turn:

    feed.py        where this host's batches come from; `wrapped.py` is the feed of any iterable
    steps.py       pads and lifts a batch, which makes it a *step*, and writes the report on it
    step_queue.py  holds the step until all hosts have agreed on it, by way of `agreement/`
    stream.py      hands it to the loop; `GlobalIterator` and `Loader` are both a `Stream`

`prefetch.py` has the threads that do this work ahead of the loop, and the rules that keep them
safe. There are two kinds of padding: `padding.py` widens rows that differ in length, and
`padding_rows.py` adds rows to a batch that is short.

Some words have a fixed meaning here:

    consumer  the user's thread, while it is inside `next` or another method of the stream
    run       a stream's life from its start, or from a restore, to its end or the next restore
    place     a point between two steps, from which a run can start
    round     one exchange among hosts: each sends a *report*, and all get the same *verdict*
    dry       of a host: it has run out of data, though its peers may not have
"""
