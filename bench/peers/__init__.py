"""Times attnd beside its peers on the same tensors: python -m bench.peers --help."""
