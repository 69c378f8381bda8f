"""Corrections of a fitted model's predictions, which need no retraining."""
