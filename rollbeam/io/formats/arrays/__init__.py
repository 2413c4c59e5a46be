"""Steps that are kept as one array for each column, in HDF5, npz or Zarr."""
