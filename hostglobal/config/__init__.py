"""YAML files: from their text to sources, streams and loaders.

A file passes through these modules in turn:

1. yaml_data.py reads the text into plain data, and document.py keeps that with its lines.
2. schema.py says what the data may be, with the help of sources.py, steps.py and values.py. Most of
   that is made from Python's own signatures, by signatures.py. mistakes.py words the errors.
3. section.py has the checked settings of one loader. It opens their data by opening.py, which calls
   the same functions and applies the same steps as a program would.
4. config.py has `Config`, which users see. It adds what needs JAX: the mesh and the loader.

Only config.py may import JAX, since `hostglobal prepare` uses all the rest.
"""
