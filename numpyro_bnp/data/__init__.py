"""What users pass in: arrays, data frames, corpora and sharded rows, and their checks.

``core/table.py`` belongs with these. It stays where pickled estimators look for it.
"""
