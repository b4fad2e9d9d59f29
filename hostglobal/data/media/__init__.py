"""Decoding and cropping images."""
