"""The one log format, for every process."""

import logging


def configure_logging(process: str) -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)-7s [{process}] %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("greenroom").setLevel(logging.INFO)
