"""What models and engines share: measures, hierarchies, kernels and the protocols."""
