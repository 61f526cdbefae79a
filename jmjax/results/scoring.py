class Scoring:
    pass
