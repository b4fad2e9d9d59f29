"""The face that users see of a dataset, and adapters for other libraries' objects."""
