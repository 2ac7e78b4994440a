"""The sampler that runs the compiled kernel."""
