"""Products and gathers on matrices that are quantised in blocks, all reading one packed copy. See `matrix`."""
