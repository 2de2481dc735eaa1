"""What a folder's blocks are and which are unsound, found without a lock and without changing anything."""

import os
from collections import defaultdict
from dataclasses import dataclass, field

from greenroom.kv.keys import BlockKey
from greenroom.kv.tiers.disk_block import HEADER_BYTES, DamageError, footprint, inspect
from greenroom.kv.tiers.disk_folder import Folder


@dataclass
class Survey:
    files: dict[BlockKey, os.stat_result] = field(default_factory=dict)
    damaged: dict[BlockKey, str] = field(default_factory=dict)  # and how
    stranded: list[BlockKey] = field(default_factory=list)  # sound, but below a missing or damaged block
    chains: list[int] = field(default_factory=list)  # for each usable block without children, its depth
    used_bytes: int = 0


def survey(folder: Folder, whole: bool) -> Survey:
    """Reads the headers, and if `whole` the data too."""
    found = Survey()
    children: defaultdict[BlockKey | None, list[BlockKey]] = defaultdict(list)
    unread = sorted(folder.block_keys())
    while unread:
        key = unread.pop()
        if key in found.files or not (status := folder.stat(key.hex())):
            continue
        try:
            header = inspect(folder, key, whole)
        except FileNotFoundError:
            continue
        except DamageError as error:
            found.damaged[key] = str(error)
        else:
            children[header.parent].append(key)
            if header.parent is not None:
                unread.append(header.parent)  # a listing can miss a file that is written while it is made
        found.files[key] = status
        found.used_bytes += footprint(status.st_size - HEADER_BYTES)

    reached = [(key, 1) for key in children.pop(None, [])]
    while reached:
        key, depth = reached.pop()
        if key not in children:
            found.chains.append(depth)
        reached += [(child, depth + 1) for child in children.pop(key, [])]
    # Servers delete children first. So a block whose parent was evicted meanwhile is not the same file now.
    for parent in [parent for parent in children if parent not in found.files or parent in found.damaged]:
        found.stranded += [
            key for key in children.pop(parent) if _same_file(found.files[key], folder.stat(key.hex()))
        ]
    for key in found.stranded:
        found.stranded += children.pop(key, [])
    return found


def _same_file(then: os.stat_result, now: os.stat_result | None) -> bool:
    return now is not None and (then.st_ino, then.st_mtime_ns) == (now.st_ino, now.st_mtime_ns)
