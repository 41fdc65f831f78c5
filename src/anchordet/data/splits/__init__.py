"""Training, validation and test splits without leakage: hold-out, deduplication and image fingerprints."""
