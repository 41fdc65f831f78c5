"""Necks: from a backbone's feature maps to the levels that a head reads."""
