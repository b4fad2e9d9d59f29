"""Bytes: `storage` lists and reads files, and `cache` keeps what is made from them."""
