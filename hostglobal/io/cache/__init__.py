"""What is derived from files: entries that outlast a run, and decoded blocks in memory."""
