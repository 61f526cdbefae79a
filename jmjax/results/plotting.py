class Plotting:
    pass
