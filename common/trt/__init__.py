"""Building and running any TensorRT engine: shape ranges, records and manifests."""
