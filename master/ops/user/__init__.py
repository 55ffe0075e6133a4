"""Users' own kernels: reading their source, checking their arguments, and splitting launches."""
