"""Measurements that are too slow or too noisy for the tests.

    speed.py         `make bench`: runs the groups of comparisons, most of which are a module each
    reliability.py   `make soak`: runs the fault campaigns, deaths.py and endurance.py
    timing.py        how every comparison is sampled and reported
    loaders.py       besides its own group, our loader and the peers' as the other groups use them

A *sampler* is a function of no arguments that measures something once, and returns seconds. A
*result* is one row of the report: a peer's time over ours, with its target. A *figure* is any other
finding, as a line of text or a dict.
"""
