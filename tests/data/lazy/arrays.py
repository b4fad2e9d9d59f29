"""Arrays for a `Lazy` to wrap, which tell what was read of them."""

import threading

import numpy as np


class Counted:
    """An array that notes each index that it is given."""

    def __init__(self, values):
        self.values = np.asarray(values)
        self.shape = self.values.shape
        self.dtype = self.values.dtype
        self.reads = []

    def __getitem__(self, index):
        assert type(index) is tuple and len(index) == self.values.ndim
        assert all(type(cut) is slice and (cut.step or 1) > 0 for cut in index)
        self.reads.append(index)
        return self.values[index]

    @property
    def values_read(self):
        return sum(self.values[index].size for index in self.reads)


class Unpicklable(Counted):
    def __init__(self, values):
        super().__init__(values)
        self.lock = threading.Lock()


class Logged(Counted):
    """It appends the values that it gives to a file, so that workers' reads are seen too."""

    def __init__(self, values, log):
        super().__init__(values)
        self.log = log

    def __getitem__(self, index):
        values = self.values[index]
        with open(self.log, "ab", buffering=0) as log:
            log.write(values.astype(np.int64).tobytes())
        return values
