"""HDF5 files, which include netCDF-4 and MAT 7.3."""
