"""Building and running any TensorRT engine: shape ranges, records and manifests. It knows no model."""
