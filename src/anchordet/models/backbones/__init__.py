"""Backbones: networks that turn images into feature maps."""

from anchordet.models.backbones.base import Backbone

__all__ = ["Backbone"]
