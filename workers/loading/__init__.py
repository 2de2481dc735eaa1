"""From the files of a checkpoint to matrices on a back end."""
