"""The figures of the reports. No other package imports matplotlib."""
