"""Figures from tables. matplotlib is imported when one is drawn."""

# A result draws each with `plot_KIND`. True for those that take `(visits, subjects)`.
KINDS = {
    "patient": True,
    "trajectories": True,
    "mean_trajectory": True,
    "mean_risk": True,
    "forest": False,
    "baseline": False,
    "calibration": True,
    "roc": True,
    "residuals": True,
    "survival": True,
    "traces": False,
    "diagnostics": True,
}
