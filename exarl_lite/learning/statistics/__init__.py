"""What the learners measure of the steps that arrive: scales, ranges and broken limits."""
