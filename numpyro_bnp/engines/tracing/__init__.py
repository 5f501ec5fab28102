"""Reading a model before it is fitted: its structure, its data and its faults."""
