"""Resizing and augmentation.

Every geometric augmentation is a `Crops` (data/batches.py), and `crops.transform_targets` maps the boxes through it.
Samplers produce one without reading pixels: ssd_sampler.py on the device, crop_sampler.py on the host.
Renderers consume one: host_renderer.py, device_renderer.py, and feature_crops.py for cached features.
augmentation.py turns a loaded batch into the network's inputs, and holds the photometric augmentations.
"""
