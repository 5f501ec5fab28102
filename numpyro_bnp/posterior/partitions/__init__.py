"""Summaries of drawn partitions, which work on arrays of labels alone."""
