"""HDF5. h5py finds out once where each dataset's bytes lie, and rows are then read in place, without it."""
