"""The mixed model that takes no account of why measurements stop."""

from dataclasses import replace

from jmjax.data.design import Design
from jmjax.data.layout import Layout
from jmjax.data.markers import MarkerDesign


def marker_alone(design: Design, marker: MarkerDesign) -> Design:
    """The same knots and categories, with no other marker, no event and no prior."""
    covariance = "diagonal" if design.spec.covariance == "diagonal" else "full"
    own = {marker.name: marker.spec}
    spec = replace(
        design.spec,
        markers=own,
        events={},
        covariance=covariance,
        rank=None,
        priors=None,
        residual_correlation=False,
    )
    compared = {name: levels for name, levels in design.compared.items() if name in spec.columns}
    changing = design.changing & spec.columns
    return replace(
        design, layout=Layout(spec, (replace(marker, partners=()),), ()), changing=changing, compared=compared
    )
