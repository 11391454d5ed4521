"""A saved summary of repeats whose plain figures were edited, and not those of each repeat."""

from typing import Any, cast

from kprof.analysis.schema import RepeatFigures

_TABLES = {"rows": ("name", "kind", "space"), "memory": ("space",)}


def is_edited(plain: RepeatFigures, shown: RepeatFigures) -> bool:
    return any(_entries(plain, table) != _entries(shown, table) for table in _TABLES)


def carry_over(
    plain: RepeatFigures, shown: RepeatFigures, runs: list[RepeatFigures]
) -> list[RepeatFigures]:
    """Scale each run as `shown` was scaled to `plain`. If that is no scaling, keep only `plain`."""
    scaled = [dict(run) for run in runs]
    for table in _TABLES:
        before, after = _entries(shown, table), _entries(plain, table)
        if before.keys() != after.keys():
            return [plain]
        changes = {
            key: {
                name: (old, new) for name, old in entry.items() if old != (new := after[key][name])
            }
            for key, entry in before.items()
        }
        if not all(old and new for each in changes.values() for old, new in each.values()):
            return [plain]
        for run, result in zip(runs, scaled, strict=True):
            entries = _entries(run, table).items()
            result[table] = [_scale(entry, changes.get(key, {})) for key, entry in entries]
    return cast(list[RepeatFigures], scaled)


def _scale(entry: dict[str, Any], changes: dict[str, tuple[int, int]]) -> dict[str, Any]:
    return entry | {
        name: entry[name] * new // old for name, (old, new) in changes.items() if entry[name]
    }


def _entries(run: Any, table: str) -> dict[tuple[str, ...], dict[str, Any]]:
    return {tuple(entry[key] for key in _TABLES[table]): entry for entry in run[table]}
