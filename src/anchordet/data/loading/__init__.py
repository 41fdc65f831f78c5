"""The LightningDataModule, its DataLoaders and the batches that they build."""
