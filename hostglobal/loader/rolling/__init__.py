"""`Rolling`: a part whose files are made into examples a few at a time, as the run comes to them.

Every other part knows its length before step 0. This one learns it wave by wave, so its order is
worked out from the lengths so far. Say that three waves turn out to have 4, 0 and 3 examples:

    count     0  1  2  3 | 4  5  6 | 7  8  9  10 | 11 ...
    wave      0  0  0  0 | 2  2  2 | 0  0  0   0 |  2
    epoch     0  0  0  0 | 0  0  0 | 1  1  1   1 |  1

Count 5 needs the lengths of all three, but the examples of wave 2 alone. A state has the lengths,
which is why a restore builds only one wave.

    source.py     `Rolling`, and its listing: which files make each wave
    waves.py      `Waves`, the dataset that a loader reads, which builds each wave at need
    building.py   a build in the background, and how to wait for one
    freezing.py   keeps the user's function as it was when it was passed
    likeness.py   whether the rows of two waves are of one kind
    repeats.py    whether another part of the mix packs the same documents
    timeline.py   from a count to an epoch, a wave and an index, as above

Two modules of the loader go with these. wave_keeper.py has a running stream hold its present waves
and build the next, and wave_changes.py compares a state's waves with those that there are now.
data/within_waves.py has the rules for the steps inside the user's function.

wave      Some of the files, and the examples that the user's function makes of them.
visit     One reading of one wave, in one epoch.
present   The wave of a part's latest example; or if it has given none, of its first.
open      Of a wave: it is built, and somebody holds it. One that nobody holds is freed.
"""
