"""The results of a diagnosis, and their text form."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from cmtp2_ext.plotting.layout import Axes, Figure


@dataclass(frozen=True)
class Quadruple:
    """A violation between two points z and z', such as the ``worst`` of a :class:`Report`.

    z is ``rows[0]`` at ``thresholds[0]``, and z' is ``rows[1]`` at ``thresholds[1]``.

    Attributes:
        violation: L(z) + L(z') - L(z ∧ z') - L(z ∨ z'), which is positive.
        chain: The index on the leading axes of ``log_cdf``.
        rows: The two row indices. The first has the lesser ``a``.
        a: The feature's values in those rows.
        thresholds: For each point, an index on each axis of the grid.
    """

    violation: float
    chain: tuple[int, ...]
    rows: tuple[int, int]
    a: tuple[float, float]
    thresholds: tuple[tuple[int, ...], tuple[int, ...]]

    def __str__(self) -> str:
        b = [point[0] if len(point) == 1 else point for point in self.thresholds]
        return (
            f"{self.violation:.3g}, between {self.a[0]:.4g} at threshold index {b[0]} "
            f"and {self.a[1]:.4g} at index {b[1]}"
        )


def _format_rate(rate: float, standard_error: float, exact: bool) -> str:
    return f"{100 * rate:.3g}%" + ("" if exact else f" ± {100 * standard_error:.2g}% (sampled)")


@dataclass(frozen=True)
class Report:
    """The violations of chains along one feature, as :func:`diagnose` returns them.

    Attributes:
        name: The feature's name.
        direction: 1 or -1.
        mean_violation: The chain penalty. On a grid of several axes it is sampled past 2³⁶
            quadruples or 2²⁶ pairs.
        violation_rate: The fraction of the same quadruples that are above the tolerance. Past
            about 2²⁷ quadruples it is sampled.
        standard_error: Of ``violation_rate``; 0 if ``exact``.
        exact: Whether ``violation_rate`` counts every quadruple.
        tolerance: The one given to :func:`diagnose`.
        worst: The :class:`Quadruple` with the largest violation, or ``None``. It is exact, unless
            the grid has several axes and the rate is sampled.
        largest_cdf_rise: The largest change of the CDF against the direction, at the thresholds
            and between the rows compared.
        checked: Whether any two rows differ in the feature.
        is_cdf: Whether the input resembles a log-CDF, and not a log-survival or a log-pmf.
    """

    name: str
    direction: int
    mean_violation: float
    violation_rate: float
    standard_error: float
    exact: bool
    tolerance: float
    worst: Quadruple | None
    largest_cdf_rise: float
    positions: Tensor = field(repr=False, compare=False)  # [n] values of the feature
    local_violations: Tensor = field(repr=False, compare=False)  # [n - 1, steps of the grid]
    checked: bool = True
    is_cdf: bool = True

    @property
    def rises_stochastically(self) -> bool | None:
        """Whether the CDF follows the direction, at the thresholds and rows compared.

        It is ``None`` if nothing was compared, or if the input is not a log-CDF.
        """
        return self.largest_cdf_rise <= self.tolerance if self.checked and self.is_cdf else None

    def __str__(self) -> str:
        if not self.checked:
            return f"{self.name}\n  not checked: no two rows differ in it"
        verb = "rises" if self.direction > 0 else "falls"
        answer = "yes"
        if not self.is_cdf:
            answer = "unknown, as the input does not look like a log-CDF"
        elif not self.rises_stochastically:
            answer = f"no, the CDF is non-monotone by up to {self.largest_cdf_rise:.3g}"
        rate = _format_rate(self.violation_rate, self.standard_error, self.exact)
        return (
            f"{self.name}\n"
            f"  mean violation:        {self.mean_violation:.3g}\n"
            f"  violation rate:        {rate} above {self.tolerance:g}\n"
            f"  worst:                 {self.worst or 'none'}\n"
            f"  {verb} stochastically:  {answer}"
        )

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw a heat map of the violations between adjacent rows and thresholds.

        Every violation is a sum of such terms, so the map shows where they arise.

        Args:
            ax: The axes to draw on. ``None`` creates a figure.

        Returns:
            The figure of the axes.

        Raises:
            ImportError: If matplotlib is not installed.

        Example:
            >>> from cmtp2_ext import diagnose
            >>> diagnose(torch.tensor([[-2.0, 0.0], [-1.0, 0.0]]), None).plot().axes[0].get_title()
            '25% violated'
        """
        from cmtp2_ext.plotting.diagnosis import plot_violations

        return plot_violations(self, ax)


@dataclass(frozen=True)
class ModelReport:
    """The violations of a model, as :func:`diagnose_model` returns them.

    Attributes:
        features: A :class:`Report` for each constrained feature, by name.
        lattice_violation_rate: The sampled rate of the inequality of :class:`CMTP2Loss`, which
            :class:`AxisTP2Loss` does not aim to lower.
        lattice_standard_error: The standard error of that rate.
    """

    features: dict[str, Report]
    lattice_violation_rate: float
    lattice_standard_error: float

    @property
    def mean_violation(self) -> float:
        """The mean of the features' ``mean_violation``."""
        return sum(report.mean_violation for report in self.features.values()) / len(self.features)

    @property
    def violation_rate(self) -> float:
        """The mean of the features' ``violation_rate``."""
        return sum(report.violation_rate for report in self.features.values()) / len(self.features)

    def __str__(self) -> str:
        return "\n".join(map(str, self.features.values()))

    def plot(self) -> "Figure":
        """Return a figure with one :meth:`Report.plot` for each feature. Needs matplotlib."""
        from cmtp2_ext.plotting.layout import plot_panels

        return plot_panels(Report.plot, self.features.values())
