"""A plain mixture as a part of another likelihood."""

from typing import Any

from numpyro_bnp.models.mixture.likelihood import Mixture
from numpyro_bnp.types import Input


class InnerMixture(Mixture):
    """A mixture whose errors have this ``title``: that of the likelihood that the user wrote."""

    pytree_aux_fields = ("title",)

    def __init__(self, title: str, *args: Any, **options: Any) -> None:
        self.title = title
        super().__init__(*args, **options)

    @property
    def _title(self) -> str:
        return self.title

    def _check_encoding(self, name: str, value: Input) -> None:
        """The outer likelihood checks that, before it reshapes the user's data."""
