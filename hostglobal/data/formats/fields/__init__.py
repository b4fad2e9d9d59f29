"""`hg.sources.xarray`: named arrays that share a dimension, of which each index is an example.

    stored.py        `Stored`: one dataset as xarray has opened it, and reads from it
    zarr_objects.py  the files of a Zarr store, through our storage, and whether they are whole
    zarr_store.py    those as the `Store` that zarr reads through
    zarr_group.py    the `Stored` of a Zarr store
    hdf5_bytes.py    a `File` as the file object that HDF5 reads through
    netcdf.py        the `Stored` of a NetCDF-4 file
    outlines.py      which variables an example has, and whether several files fit together
    coordinate.py    the order of files along the dimension, and gaps in it
    field.py         `Field`: one variable over all files, read by chunks that are kept in memory
    digests.py       what a saved state knows the data by
    xarray.py        the opener, and the dataset

xarray decodes all values, and zarr and HDF5 find the chunks. A chunk's *place* is its number along
each dimension.
"""
