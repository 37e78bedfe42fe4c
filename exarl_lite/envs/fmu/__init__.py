"""Models that a modelling tool has exported as an FMU, by the Functional Mock-up Interface."""
