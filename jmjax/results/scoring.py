from jmjax.results.predicting import Predictor


class Scoring(Predictor):
    pass
