"""Recordings of robots, in LeRobot's layout: Parquet files of frames, with videos beside them.

metadata.py   what the folder `meta/` says, in one form for all versions
stats.py      the statistics that it has of each column
episodes.py   checks that the Parquet files have the episodes that the metadata lists
cameras.py    the readables that give a camera's pictures
lerobot.py    the dataset, which is a view of our Parquet dataset
"""
