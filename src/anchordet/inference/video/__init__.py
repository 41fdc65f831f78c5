"""Video decoding and encoding, and prefetching from live sources."""
