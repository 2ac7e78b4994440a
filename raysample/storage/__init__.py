"""Checkpoints and results in Zarr, in a local directory or on S3."""
