"""Writes the results of a loader's rows to a folder of Parquet files, each row exactly once.

Each host writes its own rows to files that readers do not yet see. Every so many steps, one host
records all hosts' new files in a *commit*, together with the loader's state. A job that is killed
loses only what came after its last commit, and the next job computes just that again.

    results.py     `Results`: the user's loop, which hands all slow work to one thread
    writer.py      that thread's work: filling files, and meeting the other hosts to commit them
    commits.py     the folder's layout, and the protocol that is safe against kills and rival jobs
    opening.py     the checks with which a job begins
    rewriting.py   the pass with which it ends, which gives all files one schema
    tables.py      from the user's columns to Arrow and Parquet
"""
