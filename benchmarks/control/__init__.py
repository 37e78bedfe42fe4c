"""The benchmark of limits, set points, residuals and smoothing."""
