"""vLLM on attnd and on FlashAttention-3: python -m bench.engine --help."""
