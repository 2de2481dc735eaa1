"""Where records come from: a server, or files."""

import argparse
import contextlib
import http.client
import os
import sys
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from greenroom.cli.chat.screen import neutralised
from greenroom.cli.client_flags import key_headers
from greenroom.spec.errors import SetupError
from greenroom.spec.records import (
    MOST_RECORDS,
    REPLAY_PREFIX,
    RequestRecord,
    Summary,
    parse_record,
    record_lines,
)

Answer = TypeVar("Answer")
_KEY_VARIABLES = ("GREENROOM_API_KEY", "VLLM_API_KEY")
_MOST_WARNINGS = 5


class Refusal(SetupError):
    """The server answered, but not as asked."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"The server answered {status}: {message}")
        self.status = status


class _Found(msgspec.Struct):
    records: list[Summary]


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """One would carry the key to another address."""

    def redirect_request(self, *arguments: object, **named: object) -> None:
        return None


class Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url.removesuffix("/v1")
        key = api_key or next(filter(None, map(os.environ.get, _KEY_VARIABLES)), None)
        self._headers = key_headers(key) | {"Content-Type": "application/json"}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects())

    def ask(self, path: str, body: object, kind: type[Answer]) -> Answer:
        """With no body, it is a GET."""
        try:
            data = None if body is None else msgspec.json.encode(body)
            with self._opener.open(urllib.request.Request(self.url + path, data, self._headers)) as response:
                return msgspec.json.decode(response.read(), type=kind)
        except urllib.error.HTTPError as error:
            message = error.reason
            with error, contextlib.suppress(msgspec.DecodeError, LookupError, TypeError, OSError):
                message = msgspec.json.decode(error.read())["error"]["message"]
            raise Refusal(error.code, message) from None
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            cause = f"Could not ask {self.url}: {getattr(error, 'reason', error)}."
            raise SetupError(cause, "Start the server, or give its --url.") from None
        except msgspec.DecodeError as error:
            cause = f"{self.url} did not answer as Greenroom does: {error}."
            raise SetupError(cause, "Check --url.") from None


class Source:
    """The records that the command line names, from the oldest on. `--all` leaves out earlier replays."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.server = Server(arguments.url, arguments.api_key)
        self._file: Path | None = arguments.file
        self._id: str | None = arguments.id

    def records(self) -> Iterator[RequestRecord]:
        count = 0
        # A server's are all fetched first, since the records of replays would push them out.
        for record in self._read(self._file) if self._file else list(self._fetch()):
            count += 1
            yield record
        if not count:
            what = "no records" if self._id is None else f"no record {self._id!r}"
            cure = "Check the id, and that the key is its tenant's. Newer records replace the oldest."
            raise SetupError(f"{self._file or self.server.url} has {what}.", cure if self._id else "")

    def _wants(self, id: str) -> bool:
        if self._id is None:
            return not id.startswith(REPLAY_PREFIX)
        return id.startswith(self._id) and not id.removeprefix(self._id)[:1].isalnum()

    def _fetch(self) -> Iterator[RequestRecord]:
        search = {"limit": MOST_RECORDS, "related_to": self._id}
        for summary in reversed(self.server.ask("/records/search", search, _Found).records):
            if self._wants(summary.id):
                try:
                    yield self.server.ask(
                        f"/records/{urllib.parse.quote(summary.id, '')}", None, RequestRecord
                    )
                except Refusal as refusal:
                    if refusal.status != 404:  # which means that a newer record has just replaced it
                        raise
                    _warn(f"Skipped {summary.id}. {refusal}")

    def _read(self, path: Path) -> Iterator[RequestRecord]:
        seen, skipped = set(), 0
        for place, line in _lines(path):
            try:
                record = parse_record(line)
            except ValueError as error:
                if (skipped := skipped + 1) <= _MOST_WARNINGS:
                    _warn(f"Skipped {place}, which is not a record: {error}.")
                continue
            if self._wants(record.id) and (record.id, record.began) not in seen:
                seen.add((record.id, record.began))
                yield record


def _lines(path: Path) -> Iterator[tuple[str, bytes]]:
    try:
        # One record may have been saved with indentation, or by an editor that marks its encoding.
        whole = path.read_bytes().removeprefix(b"\xef\xbb\xbf") if path.is_file() else b""
        if _is_json(whole):
            yield str(path), whole
        else:
            yield from record_lines(path)
    except OSError as error:
        cure = "Give --file a record that was saved, or the folder of --record-dir."
        raise SetupError(f"Cannot read {str(path)!r}: {error.strerror}.", cure) from None


def _is_json(text: bytes) -> bool:
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        return bool(msgspec.json.decode(text, type=msgspec.Raw))
    return False


def _warn(text: str) -> None:
    print(f"warning: {neutralised(text)}", file=sys.stderr)
