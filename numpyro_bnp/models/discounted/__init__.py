"""The hierarchical Pitman-Yor process: a child measure with a discount.

- ``child.py`` has the law of such a child's weights and tables.
- ``stable.py`` has the positive stable variables that make its weights.
- ``stirling.py`` has the generalised Stirling numbers that count its seatings, and ``saddle.py``
  approximates those of very many tables.
- ``symbols.py`` has a root over a fixed vocabulary, and a likelihood that observes its words.
"""
