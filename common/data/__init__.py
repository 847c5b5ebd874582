"""What training reads: latent shards, and the order of their samples."""
