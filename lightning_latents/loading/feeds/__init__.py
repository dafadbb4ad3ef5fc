"""The working part of a `LatentLoader`: which batches come next. The pipeline then reads them."""
