"""What the draws of a topic model answer.

- ``topics.py`` estimates the topics, which ``shares.py`` matches between draws and weighs.
- ``perplexity.py`` scores held-out documents.
"""
