"""Distributions whose arrays JAX meets in the same order in every process."""


class OrderedFields:
    """For a distribution that has jitted methods.

    NumPyro orders the fields by their hashes, which differ between processes. The arguments of a
    jitted method would too, so a program on disk would not be found again.
    """

    @classmethod
    def gather_pytree_data_fields(cls) -> tuple[str, ...]:
        return tuple(sorted(super().gather_pytree_data_fields()))  # type: ignore[misc]
