"""Pure functions from the annotations, the hardware and the budget to the keys left at null or `auto`.

Nothing here decodes an image, builds a network or prints.
"""
