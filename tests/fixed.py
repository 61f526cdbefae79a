"""A result with parameters chosen by hand, and no uncertainty in them."""

from dataclasses import dataclass

import numpy as np

from jmjax.data.design import freeze
from jmjax.infer.estimate import Approximation
from jmjax.predict.belief import NormalBelief
from jmjax.predict.mixed import ordinary
from jmjax.results.base import Result
from jmjax.results.population import Population
from jmjax.results.predicting import Predictor
from jmjax.results.simulating import Simulating


@dataclass
class Fixed(Predictor, Population, Simulating):
    design: object
    free: object
    _events, _markers, _categories = Result._events, Result._markers, Result._categories

    @classmethod
    def at(cls, model, parameters, visits, subjects, tables=None):
        design = freeze(model.spec, visits, subjects, tables).design.whole
        reported = np.array([parameters[part][term] for part, term in design.layout.names])
        return cls(design, design.layout.from_reported(reported))

    @property
    def _belief(self):
        certain = Approximation((), self.free, np.zeros((len(self.free),) * 2))
        return ordinary(NormalBelief(self.design, self.free, certain))
