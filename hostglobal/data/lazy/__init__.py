"""Arrays that are sliced first and read later, so that a host fetches only what it holds.

    readable.py   `Readable`: where values come from. Our formats subclass it; a user's is wrapped.
    pieces.py     which values of which readables make up an array, and how that is sliced
    reading.py    fills arrays from their readables, with as few reads as it can
    array.py      `Lazy`, the face that users see of these

A *selection* is a `range` of indices for each dimension of a readable. A *request* asks for one
selection to be copied to some memory. loader/lazy_leaves.py decides what a host requests.
"""
