"""Tables in, checked; frozen designs; padded batches."""
