resize = grid_sample = None
