"""What the draws of a topic model answer.

- ``topics.py`` estimates the topics, and ``shares.py`` counts the tokens in each.
- ``perplexity.py`` scores held-out documents.
"""
