"""Adapters to other libraries. Each file imports its library, so none is imported here."""
