"""The log's formats, for every process. A record's `fields` become keys of a JSON line."""

import json
import logging
from datetime import UTC, datetime

LOG_FORMATS = ("text", "json")


class _JsonLines(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "host": self._process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def configure_logging(process: str, log_format: str = "text") -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter(f"%(asctime)s %(levelname)-7s [{process}] %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonLines(process) if log_format == "json" else text)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("greenroom").setLevel(logging.INFO)
