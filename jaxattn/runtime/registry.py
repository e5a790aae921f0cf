"""Finds a user's class by the name that a config gives it."""

from jaxattn.errors import InputError


def register[Class: type](known: dict[str, Class], cls: Class, attribute: str) -> None:
    """Lists a class under its value of that attribute, if it has its own, and no other class has taken it."""
    name = vars(cls).get(attribute)
    if name is None:
        return
    owner = known.get(name, cls)
    # Classes are compared by name, since a notebook's cell that is run again makes a new one.
    if (owner.__module__, owner.__qualname__) != (cls.__module__, cls.__qualname__):
        raise InputError(f"{cls.__name__} can't have the {attribute} {name!r}, which {owner.__module__} has taken")
    known[name] = cls
