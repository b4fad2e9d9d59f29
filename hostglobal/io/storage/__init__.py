"""Files: finding them, reading their bytes, and noticing when they change."""
