"""scikit-learn estimators that are monotone by construction.

This is the only part of the library that needs scikit-learn, so ``cmtp2_ext`` does not import it.
"""

from cmtp2_ext.estimator.classifier import MonotoneClassifier
from cmtp2_ext.estimator.regressor import MonotoneRegressor
from cmtp2_ext.estimator.scorer import crps_scorer

__all__ = ["MonotoneClassifier", "MonotoneRegressor", "crps_scorer"]

# A pickle names its class by module, and must outlive the layout of this package.
MonotoneClassifier.__module__ = MonotoneRegressor.__module__ = crps_scorer.__module__ = __name__
