"""Refusing what attnd cannot honour."""


def refuse(**arguments: object) -> None:
    """Raises for the first argument that is set: not None, false, 0 or "NONE"."""
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, int | float | str) and value in (0, "NONE")):
            raise NotImplementedError(f"{name} is given, but attnd's stand-in cannot honour it")
