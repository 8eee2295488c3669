"""A run's setup says all that changes its results. Hash one, or list how two differ."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hookscope.core.hashing import UNHASHABLE

Setup = Mapping[str, Any]  # as JSON holds it
Changes = dict[str, str]  # each setting that differs, with its old and new value if those say anything


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def changes(stored: Setup, wanted: Setup, may_be_unknown: Collection[str] = ()) -> Changes:
    """The settings in `wanted` that `stored` has otherwise. Those in `may_be_unknown` may be missing."""
    found: Changes = {}
    for path, then, now in _settings(stored, json.loads(json.dumps(wanted, default=str)), ""):
        if then != now and not (then is None and path in may_be_unknown):
            name = re.sub(r"^options |[ _](sha256|xxh3)$", "", path)
            if str(now).startswith(UNHASHABLE):
                found[name] = "hold something that cannot be compared, such as an open file or a lock"
                continue
            found[name] = "" if path.endswith(("sha256", "xxh3")) else f"was {then!r:.200}, now {now!r:.200}"
    return found


def _settings(stored: Any, wanted: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Dicts are groups of settings, but for those whose keys the user chooses."""
    if isinstance(stored, dict) and isinstance(wanted, dict) and not path.endswith(("sites", "template_args")):
        for name, value in wanted.items():
            yield from _settings(stored.get(name), value, f"{path} {name}".strip())
    else:
        yield path, stored, wanted
