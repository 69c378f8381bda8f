"""Stage 3: the guarantee, the penalty and LightGBM side by side, on raw tables."""
