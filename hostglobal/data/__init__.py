"""Examples by index: the dataset core, and the formats, views and text that build on it."""
