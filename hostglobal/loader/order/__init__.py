"""From positions in a stream to indices in its sources: numpy, with no I/O."""
