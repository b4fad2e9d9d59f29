"""Decoding and cropping images, for a loader's `transform`. They need the `images` extra."""

from hostglobal.data.media.crops import center_crop, decode, random_crop

__all__ = ["center_crop", "decode", "random_crop"]
