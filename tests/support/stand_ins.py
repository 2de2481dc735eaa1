"""Puts the tests' own subclasses of actors into a real server."""

import os
from pathlib import Path


def with_actors(folder, **classes):
    """The environment in which hosts run these classes, by kind. A host imports only those that it runs."""
    names = {kind: f"{each.__module__}:{each.__name__}" for kind, each in classes.items()}
    source = f"from greenroom.actors.registry import ACTOR_CLASSES\nACTOR_CLASSES.update({names!r})\n"
    (folder / "sitecustomize.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[1])])}
