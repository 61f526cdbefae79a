class Checks:
    pass
