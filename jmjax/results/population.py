class Population:
    pass
