"""Changes to a running loader: `set_weights`, `skip` and `exclude`; and `seen`, to count by them.

A stream stays a pure function, now of its configuration and of a record of changes. Each change has
the position at which it was made, and holds from there on. So a change is made by recording it,
working out the stream that the new record gives, and moving there as a restore would. Whatever was
prefetched is dropped by that move. A state has the record, so a resumed run needs no edit.

    changes.py      `Steering`, the record, and how each change adds to it
    exclusions.py   the records that are excluded, and what that does to a step's examples
    holders.py      the files that the parts read, and their numbers
    cuts.py         whether the parts that read a `Rolling`'s file number its records alike
    saved.py        the record as a state has it
    contents.py     the digests by which a state knows a file with excluded records
    finding.py      those files, among data that may have been renamed or changed
    steerer.py      the calls themselves: their checks, and the meeting at which hosts compare them
    seen.py         what a run has had, counted from the order and the record

mark   A position. It also has each part's count there, once the turns before it are forgotten.
fold   What stands for the changes of weights that are too old to keep: the counts and the debts
       that they led to.
"""
