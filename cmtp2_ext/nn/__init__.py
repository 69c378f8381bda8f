"""Modules that give a log-CDF."""

from cmtp2_ext.nn.heads import CumulativeSoftmaxHead, LogisticHead, NormalHead
from cmtp2_ext.nn.monotone import MonotoneNetwork
from cmtp2_ext.nn.transformation import TransformationHead

__all__ = [
    "CumulativeSoftmaxHead",
    "LogisticHead",
    "MonotoneNetwork",
    "NormalHead",
    "TransformationHead",
]
