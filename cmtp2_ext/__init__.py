"""The exact conditional MTP2 penalty, for networks that predict a whole distribution."""

from cmtp2_ext import metrics, reference
from cmtp2_ext.diagnostics.diagnose import diagnose
from cmtp2_ext.diagnostics.model import diagnose_model
from cmtp2_ext.diagnostics.report import ModelReport, Quadruple, Report
from cmtp2_ext.distributions import Binned, Grid, log_cdf_of, tail_dense_thresholds
from cmtp2_ext.inspection.audit import audit
from cmtp2_ext.inspection.feature_audit import FeatureAudit, Move
from cmtp2_ext.inspection.report import AuditReport
from cmtp2_ext.losses import AxisTP2Loss, CMTP2Loss, balance_losses, gather_rows
from cmtp2_ext.nn import (
    CumulativeSoftmaxHead,
    LogisticHead,
    MonotoneNetwork,
    NormalHead,
    TransformationHead,
)
from cmtp2_ext.ops import (
    chain_penalty,
    floored_log,
    lattice_penalty,
    lattice_points,
    log_cumulative_softmax,
)
from cmtp2_ext.postprocessing.monotone import make_monotone
from cmtp2_ext.postprocessing.predictor import MonotonePredictor

__all__ = [
    "AuditReport",
    "AxisTP2Loss",
    "Binned",
    "CMTP2Loss",
    "CumulativeSoftmaxHead",
    "FeatureAudit",
    "Grid",
    "LogisticHead",
    "ModelReport",
    "MonotoneNetwork",
    "MonotonePredictor",
    "Move",
    "NormalHead",
    "Quadruple",
    "Report",
    "TransformationHead",
    "audit",
    "balance_losses",
    "chain_penalty",
    "diagnose",
    "diagnose_model",
    "floored_log",
    "gather_rows",
    "lattice_penalty",
    "lattice_points",
    "log_cdf_of",
    "log_cumulative_softmax",
    "make_monotone",
    "metrics",
    "reference",
    "tail_dense_thresholds",
]
