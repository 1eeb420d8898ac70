"""Attention and grouped GEMM from attnd. `attnd.kernels` runs its kernels on PyTorch tensors."""
