"""A base whose atoms are functions, for dependent Dirichlet processes."""
