"""Files of arrays: NumPy's, safetensors and torch's.

1. A reader (`npy`, `npz`, `safetensors` or `torch_files`, as the registry says) takes a blob of bytes, and describes
   each array in it as a `StoredArray`. `blobs`, `zips` and `magics` serve the readers.
2. `layout` decides whether a row is a slice of those arrays, or a whole file, which `formats.samples` reads.
3. For slices, `mappable` converts what does not lie plainly in its file, `series` and `shards` sort the arrays into
   fields and shards, and `stacked` is the table.
"""
