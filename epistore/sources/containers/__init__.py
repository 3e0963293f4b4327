"""Reading the arrays out of a kind of file, such as npz or HDF5, whatever they mean."""
