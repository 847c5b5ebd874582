"""From a user's files to training batches: sources, captions, decoding, shards, prep's ledger and the dataset."""
