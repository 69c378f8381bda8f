"""The accuracy that ``make_monotone`` costs, on models that have no constraints."""
