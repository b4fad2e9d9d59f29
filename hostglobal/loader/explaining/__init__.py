"""Who holds what, in words and as a picture, with or without a cluster.

Each report is first worked out as *facts*: plain JSON, which `--json` and `as_dict` give as it is.
The text and the picture are made from those facts, so the three cannot disagree.

    explanation.py   `explain`: the facts of a batch's leaves, and of which hosts read its rows
    text.py          those facts as text, and the tables that all reports use
    picture.py       those facts as a picture
    stages.py        facts and text of a run's schedules, for `hostglobal explain`
    buckets.py       the same, of a `Budget`'s length buckets
    waves.py         the same, of the waves of a `Rolling`
    changes.py       the same, of what a checkpoint says was done to the running loader
"""
