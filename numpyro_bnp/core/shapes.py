"""Declining NumPyro's ``infer_shapes``, whose default takes every value for a scalar."""

from numpyro_bnp.types import Shape


class UnknownShapes:
    """For a distribution whose shapes depend on more than the shapes of its arguments."""

    @classmethod
    def infer_shapes(cls, *args: object, **kwargs: object) -> tuple[Shape, Shape]:
        raise NotImplementedError(
            f"The shapes of {cls.__name__} do not follow from those of its arguments. Make one, "
            "and read its batch_shape and event_shape."
        )
