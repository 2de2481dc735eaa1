"""Places where KV blocks are kept beyond the device. tier.py says what one must do."""

from pathlib import Path

from greenroom.kv.tiers.disk import DiskTier
from greenroom.kv.tiers.ram import RamTier
from greenroom.kv.tiers.remote import RemoteTier
from greenroom.kv.tiers.tier import Tier
from greenroom.spec.options import TierOptions


def open_tiers(options: TierOptions) -> dict[str, Tier]:
    """By name, the quickest first."""
    tiers: dict[str, Tier] = {}
    if options.ram_bytes:
        tiers["ram"] = RamTier(options.ram_bytes)
    if options.disk_dir:
        tiers["disk"] = DiskTier(Path(options.disk_dir), options.disk_bytes)
    if options.remote:
        tiers["remote"] = RemoteTier(options.remote, options.read_timeout_s)
    return tiers
