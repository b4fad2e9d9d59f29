"""The threads and processes that share the decoding and transforming of a loader's examples.

parallel.py    cuts each step into tasks, and runs them on threads or hands them to workers
processes.py   a host's pool of workers: which one gets a task, and replacing those that end
handle.py      the host's side of one worker: starting it, waiting for it, and its failure
worker.py      the worker's side: the loop that answers requests
ipc.py         the messages between the two, and how they travel
memmaps.py     pickles a memory-mapped array without copying it
turns.py       keeps threads in order
"""
