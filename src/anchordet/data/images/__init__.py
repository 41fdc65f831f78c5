"""Image decoding, including images of more than 8 bits or more than 3 bands."""
