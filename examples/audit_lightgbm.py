"""Audits LightGBM's quantiles of doctor visits, makes them monotone, and audits them again.

Visits should increase with illness, and decrease with the fraction of the bill that the patient
pays. LightGBM has no monotone constraints for its quantile objective, so nothing makes them do so.
The dataset is Cameron and Trivedi's extract of the RAND Health Insurance Experiment. It is in the
public domain, and comes with statsmodels.

Usage: python examples/audit_lightgbm.py [audit.png]
"""

import sys
from collections.abc import Callable

import lightgbm
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import mean_pinball_loss
from statsmodels.datasets import randhie

import cmtp2_ext

DIRECTIONS = {"diseases": 1, "health": -1, "coinsurance": -1}
LEVELS = {"50% quantile": 0.5, "75% quantile": 0.75, "90% quantile": 0.9}

Predict = Callable[[pd.DataFrame], pd.DataFrame]


def load_patients() -> tuple[pd.DataFrame, pd.Series]:
    frame = randhie.load_pandas().data
    health = (3 - frame.hlthg - 2 * frame.hlthf - 3 * frame.hlthp).astype(int)
    X = pd.DataFrame(
        {
            "diseases": frame.disea,
            "health": pd.Categorical.from_codes(
                health, ["poor", "fair", "good", "excellent"], ordered=True
            ),
            "coinsurance": np.expm1(frame.lncoins).round(),
            "limited": frame.physlm > 0.5,
            "deductible": frame.idp == 1,
        }
    )
    return X, frame.mdvis


def fit_quantile_models(X: pd.DataFrame, y: pd.Series) -> Predict:
    models = {
        name: lightgbm.LGBMRegressor(
            objective="quantile", alpha=level, n_estimators=50, n_jobs=1, verbose=-1
        ).fit(X, y)
        for name, level in LEVELS.items()
    }
    return lambda rows: pd.DataFrame({name: model.predict(rows) for name, model in models.items()})


def compute_pinball_loss(quantiles: pd.DataFrame, y: pd.Series) -> float:
    return np.mean([mean_pinball_loss(y, quantiles[name], alpha=LEVELS[name]) for name in LEVELS])


def plot_repair(report: cmtp2_ext.AuditReport, monotone: Predict, X: pd.DataFrame) -> Figure:
    """Draw the repaired quantiles over the report's figure of each feature's worst row."""
    figure = report.plot()
    for ax, (name, feature) in zip(figure.axes, report.features.items(), strict=True):
        if feature.worst:
            values = X[name].drop_duplicates().sort_values().array
            rows = X.loc[[feature.worst.row] * len(values)].assign(**{name: values})
            for line, quantiles in zip(list(ax.lines), monotone(rows).to_numpy().T, strict=False):
                ax.plot(line.get_xdata(), quantiles, "--", color=line.get_color(), lw=2.5)
    figure.suptitle("Solid: LightGBM. Dashed: after make_monotone.")
    return figure


def main(figure_path: str = "audit.png") -> None:
    X, visits = load_patients()
    is_test = X.index // 100 % 10 == 0  # in blocks, since a patient's years are adjacent rows
    X_train, X_test, audited = X[~is_test], X[is_test], X[is_test][::20]
    predict = fit_quantile_models(X_train, visits[~is_test])

    report = cmtp2_ext.audit(predict, audited, DIRECTIONS)
    print("Before:", report, sep="\n", end="\n\n")

    monotone = cmtp2_ext.make_monotone(predict, X_train, DIRECTIONS)
    print("After:", cmtp2_ext.audit(monotone, audited, DIRECTIONS), sep="\n", end="\n\n")

    before, after = (compute_pinball_loss(f(X_test), visits[is_test]) for f in (predict, monotone))
    print(f"A quantile changes by {monotone.mean_abs_change:.2f} visits on average.")
    print(f"Test pinball loss: {before:.4f} before, {after:.4f} after ({after / before - 1:+.1%}).")
    plot_repair(report, monotone, audited).savefig(figure_path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
