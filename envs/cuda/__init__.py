"""Runs a compiled `body(index, *arguments)` for many indices at once on a GPU, on torch's tensors.

numba-cuda only compiles, which needs no GPU. Kernels are launched through NVIDIA's driver on
torch's current stream, so that a CUDA graph captures them together with torch's own.
"""
