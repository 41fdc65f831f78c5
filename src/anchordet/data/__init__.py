"""From files to batches.

    formats      one module for each label format
    discovery    lists files, reads labels, pairs them with images and validates them into `Record`s
    splits       assigns records to training and validation, without duplicates across splits
    images       decodes images
    transforms   resizes, crops and augments
    loading      the LightningDataModule and its DataLoaders

The commands call `dataset` and `evaluation_data`.
"""
