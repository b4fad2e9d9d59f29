"""How hosts come to the same verdict on each step, through the coordinator's key-value store."""
