"""Operating system and hardware services: console output, files, devices, processes and signals."""
