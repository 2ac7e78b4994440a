"""The GPU back end. Only `device`, `build` and `compiler` need the `cuda` extra."""
