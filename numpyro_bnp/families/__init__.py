"""Conjugate pairs: a prior over atoms together with the kernel that it is conjugate to."""

from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.families.bernoulli import Bernoulli
from numpyro_bnp.families.columns import Columns
from numpyro_bnp.families.dirichlet import Categorical, Multinomial
from numpyro_bnp.families.linear_regression import LinearRegression
from numpyro_bnp.families.multivariate_normal import MultivariateNormal
from numpyro_bnp.families.multivariate_regression import MultivariateRegression
from numpyro_bnp.families.normal import DiagonalNormal, Normal
from numpyro_bnp.families.poisson import Poisson

__all__ = [
    "Bernoulli",
    "Categorical",
    "Columns",
    "DiagonalNormal",
    "Family",
    "LinearRegression",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateRegression",
    "Normal",
    "Poisson",
]
