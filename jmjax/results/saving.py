class Saving:
    pass
