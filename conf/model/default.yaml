# What applies when nobody chooses. A checkpoint to start from replaces it.
defaults: [auto]
