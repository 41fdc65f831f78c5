"""Hydra configs, shipped inside the package as `anchordet.conf`."""
