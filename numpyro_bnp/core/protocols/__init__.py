"""The classes that a family, a process, a likelihood or a move subclasses."""
