"""From a dataset root to validated records: list files, read labels, pair them with images, read declared splits."""
