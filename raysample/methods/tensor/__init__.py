"""Tensor ABF: a bias over many CVs that is a sum of products of one-dimensional functions. See docs/tensor.md."""
