"""The heat map of a diagnosis."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cmtp2_ext.diagnostics.report import Report
from cmtp2_ext.plotting.layout import LITERAL_TEXT


def plot_violations(report: Report, ax: Axes | None) -> Figure:
    """Draw ``report.local_violations`` on ``ax`` or on a new figure, and return the figure."""
    if ax is None:
        _, ax = plt.subplots(figsize=(5, 3.6), layout="constrained")
    violations = report.local_violations
    if violations.numel():
        vmax = max(float(violations.nan_to_num(posinf=0).max()), report.tolerance, 1e-12)
        x, y = report.positions.numpy(), range(violations.shape[1] + 1)
        colors = violations.clamp_max(vmax).T.numpy()
        mesh = ax.pcolormesh(x, y, colors, cmap="Reds", vmin=0, vmax=vmax)
        plt.colorbar(mesh, ax=ax, label="violation between neighbours")
    ax.set_xlabel(report.name, **LITERAL_TEXT)
    ax.set_ylabel("threshold index")
    title = f"{100 * report.violation_rate:.3g}% violated" if report.checked else "not checked"
    ax.set_title(title, usetex=False)
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure
