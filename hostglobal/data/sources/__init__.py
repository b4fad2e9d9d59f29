"""The face that users see of a dataset, and adapters for other libraries' objects.

    source.py       `Source`, whose methods are made from the steps in views/
    registry.py     makes a public function of each format's opener
    of_sources.py   `of`, `concat` and `zip`
    of_text.py      `tokenized` and `Pack`, with their steps
    of_chats.py     `chats` and `preferences`, with theirs
    adapters.py     from a list, a table or any other object to a `Dataset`; with series.py
    wrappers.py     notices which examples a user's own wrapper picks from one of our sources

hostglobal/sources.py gives these their public names.
"""
