"""The sources of data that feed a learner, and the buffers that they keep steps in."""
