"""Call hashes: 14 bytes that stand for a call's signature, and 2 bytes of one rank's flags."""

import json
from collections.abc import Mapping

import xxhash

Signature = Mapping[str, str]
"""What ranks must agree on, by name. The first is always ``"operation"``."""

HASH_BYTES = 16

_FLAGS_AT = 14

MISMATCH = bytes(HASH_BYTES)
"""Agrees with no hash. A rank whose arguments are bad shows it."""

IN_STEP = b"in step".ljust(_FLAGS_AT) + bytes(2)
"""For ranks that are known to be in the same call, and only exchange their flags."""


def hash_of(signature: Signature) -> bytes:
    """Condense a signature."""
    return with_flags(xxhash.xxh3_128_digest(json.dumps(signature).encode()), 0)


def with_flags(call_hash: bytes, flags: int) -> bytes:
    """Replace the flags of a hash."""
    return call_hash[:_FLAGS_AT] + flags.to_bytes(2, "little")


def with_balance(call_hash: bytes, balance: int) -> bytes:
    """Append a number for the check in a segment. Those of all ranks have to add up to 0."""
    return call_hash + (balance % (1 << 64)).to_bytes(8, "little")


def flags_in(call_hash: bytes) -> int | None:
    """Return the flags of a `combined` hash, or None if it comes from different calls."""
    is_mismatch = call_hash[:_FLAGS_AT] == MISMATCH[:_FLAGS_AT]
    return None if is_mismatch else int.from_bytes(call_hash[_FLAGS_AT:], "little")


def combined(one: bytes, other: bytes) -> bytes:
    """Return a hash with the flags of both, or `MISMATCH` if they differ otherwise."""
    flags = flags_in(one), flags_in(other)
    if one[:_FLAGS_AT] != other[:_FLAGS_AT] or flags[0] is None or flags[1] is None:
        return MISMATCH
    return with_flags(one, flags[0] | flags[1])
