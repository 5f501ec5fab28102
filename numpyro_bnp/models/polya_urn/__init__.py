"""A regression whose response law is a Dirichlet process at each covariate."""
