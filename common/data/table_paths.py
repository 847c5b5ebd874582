"""Which file each row of a table means. Tools write paths from another folder, or from another machine."""

import collections
import posixpath
from collections.abc import Callable, Iterable, Iterator

from .members import Skip, plain_name
from .tables import Row

ROWS_TRIED = 1000


def _ends(path: str) -> Iterator[tuple[int, str]]:
    """The path in lower case without 0, 1, 2, ... leading folders."""
    parts = path.lower().split("/")
    return ((cut, "/".join(parts[cut:])) for cut in range(len(parts)))


def _by_ending(names: Iterable[str], root: str) -> dict[str, list[str]]:
    found = collections.defaultdict(list)
    for name in names:
        path = posixpath.join(root, name)
        for spelling in dict.fromkeys((path, posixpath.splitext(path)[0])):
            for _, end in _ends(spelling):
                found[end].append(name)
    return found


def _candidates(row: Row, by_ending: dict[str, list[str]]) -> list[str]:
    """The files whose path ends as the row's does.

    Only folders that all rows share may be dropped, and what remains must have all of the file's own. Or else
    cats/1.jpg would be taken for dogs/1.jpg.
    """
    inside = not posixpath.isabs(row.folder)  # a table within the source describes only what lies below it
    below = f"{row.folder}/" if inside and row.folder else ""
    foreign = False
    for cut, end in _ends(row.path):
        names = [name for name in by_ending.get(end, ()) if name.startswith(below)]
        if foreign:
            names = [name for name in names if name.removeprefix(below).count("/") <= end.count("/")]
        if names:
            return names
        is_folder = end.partition("/")[0] not in ("", "..")
        if is_folder and cut >= row.shared:
            break
        foreign |= is_folder
    return []


def anchor(rows: list[Row], folders: Iterable[str], exists: Callable[[str], bool]) -> list[Row]:
    """If the paths lead to files from one of `folders`, a row that doesn't has lost its file, and gets no other."""
    tried = rows[:: len(rows) // ROWS_TRIED + 1]
    for folder in folders:
        if any(exists(row._replace(folder=folder).name) for row in tried):
            return [row._replace(folder=folder, anchored=True) for row in rows]
    return rows


def _match_whole_paths(listed: dict[str, Row], names: list[str], root: str) -> dict[str, Row]:
    """In the same letter case, and then in any."""
    matched: dict[str, Row] = {}
    for spell in (str, str.lower):
        used = set(matched.values())
        free = {spell(name): row for name, row in listed.items() if row not in used}
        for name in names:
            row = free.get(spell(name)) or free.get(spell(plain_name(posixpath.join(root, name))))
            if row:
                matched.setdefault(name, row)
    return matched


def match_rows(rows: Iterable[Row], names: Iterable[str], root: str) -> tuple[dict[str, Row], list[Skip]]:
    """Each file's row, and the rows of no file. `names` are relative to `root`."""
    listed = {row.name: row for row in rows}
    if not listed:
        return {}, []
    names = list(dict.fromkeys(names))
    matched = _match_whole_paths(listed, names, root)
    used = set(matched.values())
    rest = [row for row in listed.values() if row not in used]
    by_ending = _by_ending(names, root) if not all(row.anchored for row in rest) else {}
    skips = []
    for row in sorted(rest, key=lambda row: -row.path.count("/")):  # the row that says most has the first claim
        found = [] if row.anchored else _candidates(row, by_ending)
        found = [row.path] if row.path in found else found
        if len(found) == 1 and found[0] not in matched:
            matched[found[0]] = row
        elif len(found) == 1:
            skips.append(Skip(row.name, "bad metadata line", f"a second caption for {found[0]}"))
        elif found:
            skips.append(Skip(row.name, "bad metadata line", f"it fits both {min(found)} and {max(found)}"))
        else:
            skips.append(Skip(row.name, "no picture", "listed in the metadata"))
    places = {name: place for place, name in enumerate(listed)}
    return matched, sorted(skips, key=lambda skip: places[skip.name])
