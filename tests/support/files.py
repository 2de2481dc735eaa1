"""Files that another process may be reading."""


def write_whole(path, text):
    """A reader sees the old text or the new. `Path.write_text` empties the file first."""
    staged = path.with_name(f".{path.name}.new")
    staged.write_text(text)
    staged.replace(path)
