"""The mixed model that takes no account of why measurements stop."""

from dataclasses import replace

from jmjax.data.design import Dataset
from jmjax.data.layout import Layout
from jmjax.data.markers import MarkerVisits


def marker_alone(dataset: Dataset, marker: MarkerVisits) -> Dataset:
    """The same visits, knots and categories, with no other marker, no event and no prior."""
    spec, own = dataset.design.spec, marker.design
    covariance = "diagonal" if spec.covariance == "diagonal" else "full"
    spec = replace(
        spec, markers={own.name: own.spec}, events={}, covariance=covariance, rank=None, priors=None
    )
    design = replace(dataset.design, layout=Layout(spec, (own,), ()))
    return replace(dataset, design=design, markers=(marker,), events=())
