"""Ops on CSR and row-sparse arrays. Any op without a sparse kernel falls back to dense copies."""
