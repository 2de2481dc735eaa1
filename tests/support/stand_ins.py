"""Puts the tests' own subclasses of actors into a real server."""

import os
from pathlib import Path


def at_start(folder, source):
    """The environment in which every Python process first runs this, after what the folder already has."""
    with (folder / "sitecustomize.py").open("a") as file:
        file.write(source)
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[1])])}


def with_actors_named(folder, **names):
    """By kind, each as "module:Class"."""
    source = f"from greenroom.actors.registry import ACTOR_CLASSES\nACTOR_CLASSES.update({names!r})\n"
    return at_start(folder, source)


def with_actors(folder, **classes):
    """The environment in which hosts run these classes, by kind. A host imports only those that it runs."""
    names = {kind: f"{each.__module__}:{each.__name__}" for kind, each in classes.items()}
    return with_actors_named(folder, **names)
