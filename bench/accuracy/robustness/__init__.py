"""The robustness suite: the estimator and monotone LightGBM on perturbed real datasets."""
