"""The settings of a run, and the objects that are built from them."""
