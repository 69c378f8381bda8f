"""MonotoneClassifier against tuned monotone LightGBM, by log loss on real datasets."""
