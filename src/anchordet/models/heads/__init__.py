"""Heads: class logits and box offsets from feature maps."""
