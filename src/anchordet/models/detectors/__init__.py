"""Detectors, composed of a backbone, a neck, a head, a criterion and a post-processor."""
