"""One module for each label format, listed in `registry`. Each parses a file into `Annotation`s and opens no image."""
