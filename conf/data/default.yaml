# The default of the `data` group. The data config of a source checkpoint replaces it.
defaults: [folder]
