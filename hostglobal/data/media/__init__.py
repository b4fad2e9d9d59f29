"""Decoding and cropping images.

`crops.py` has the public functions, which choose a part of a picture. `picture.py` decodes that
part, turns it upright and resizes it. It leaves JPEGs to `jpeg.py`, which decodes no more than is
needed, and images that are data, such as depth maps, to `raw.py`.
"""
