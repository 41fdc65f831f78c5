"""The LightningModule and what drives it."""
