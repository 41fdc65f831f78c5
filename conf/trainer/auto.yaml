accelerator: auto  # a CUDA GPU, else a Mac's, else the CPU
devices: ${devices}
