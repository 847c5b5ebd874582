"""Users' files as captioned samples, and latent shards as a training set."""
