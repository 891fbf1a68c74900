"""Input functions of every style, as one stream of batches."""
