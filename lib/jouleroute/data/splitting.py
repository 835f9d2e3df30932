"""Groups of related rows, and a split of them that stays put as the rows change."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Container, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jouleroute.errors import JouleRouteError
from jouleroute.text import Text, template, wording, words_of

LARGE = 0.1  # of the different rows: a larger group is too much to give up for one held-out row
# A frame is a text with a gap in it. These keep texts that are alike by chance from sharing one.
FEWEST_FILLERS = 4
FEWEST_FRAME_WORDS = 5
LONGEST_GAP = 4  # in words
LAST_GAP = 100  # the word at which the search for a gap ends
Words = tuple[str, ...]


def links(texts: Sequence[Text], named: Sequence[str] | None = None) -> list[list[str]]:
    """What each row may share with another: its group's name, its wording and its template.

    `named` holds the group column's cells, of which a blank one links nothing.
    """
    # A name begins with a space and a template with a tab, so neither is taken for a wording.
    found = [[f" {name}"] if name else [] for name in named or [""] * len(texts)]
    uncased = {}
    for row, (own, text) in enumerate(zip(found, texts, strict=True)):
        if not isinstance(text, str):
            own += map(wording, text)
            continue
        own.append(wording(text))
        if marked := template(text):
            own.append(f"\t{marked}")
        elif not text[:1].isupper():
            uncased[row] = tuple(words_of(text))
    frames = _frames(set(uncased.values()))
    for row, words in uncased.items():
        found[row] += frames.get(words, [])
    return found


def _frames(texts: set[Words]) -> dict[Words, list[str]]:
    """The templates of texts in which no capital marks a name, as in Chinese or in lower case.

    There, a template is what several texts share when one short run of words is left out.
    """
    frames = defaultdict(list)
    for start in range(LAST_GAP):
        # Only texts that begin alike can share a frame whose gap comes later.
        beginnings = Counter(words[:start] for words in texts if len(words) > start)
        texts = {words for words in texts if beginnings[words[:start]] >= FEWEST_FILLERS}
        sharing = defaultdict(list)
        for words in texts:
            for end in range(start + 1, min(start + LONGEST_GAP, len(words)) + 1):
                if len(words) - (end - start) >= max(FEWEST_FRAME_WORDS, 2 * (end - start)):
                    sharing[" ".join(["\t", *words[:start], "*", *words[end:]])].append(words)
        for frame, members in sharing.items():
            for words in members if len(members) >= FEWEST_FILLERS else ():
                frames[words].append(frame)
    return frames


def groups_of(texts: Sequence[Text], named: Sequence[str] | None = None) -> np.ndarray:
    """A group number for each row, from 0. `named` holds the group column's cells.

    Rows that share a link are in one group, and so are rows that a chain of such rows joins.
    """
    return _connected(links(texts, named))


def one_of_each(groups: Sequence[int] | np.ndarray, seed: int) -> list[int]:
    """The sorted positions of one randomly drawn row for each group."""
    return _first_of_each(np.asarray(groups), np.random.default_rng(seed).permutation(len(groups)))


def split(
    texts: Sequence[Text],
    labels: Sequence[int],
    shares: Sequence[float],
    seed: int,
    named: Sequence[str] | None = None,
    trained_on: Container[str] = (),
) -> list[list[int]]:
    """Return the positions of the rows in each part, in order. The first part is for training.

    A group's part follows from a hash of its text or name, so other rows do not move it. Training
    also takes each group that is large, has a link in `trained_on`, or is a class's only chance of
    a training row. It keeps all its rows. The other parts keep one for each group, since tests and
    intervals take rows as independent. No part is empty.
    """
    linked = links(texts, named)
    groups = _connected(linked)
    members = defaultdict(list)
    for row, group in enumerate(groups.tolist()):
        members[group].append(row)
    # A name comes before any wording, and a first text is the one that later pairs tend to share.
    draw = {g: _draw(seed, min(linked[row][0] for row in rows)) for g, rows in members.items()}
    order = sorted(members, key=draw.__getitem__)
    edges = np.cumsum(shares)[:-1] / sum(shares)
    part = dict(zip(order, np.searchsorted(edges, [draw[g] for g in order]).tolist()))

    different = {(group, *own) for group, own in zip(groups.tolist(), linked)}
    sizes = Counter(group for group, *_ in different)
    fixed = {group for group, size in sizes.items() if size > max(LARGE * len(different), 10)}
    fixed |= {group for group, *own in different if any(link in trained_on for link in own)}
    part |= dict.fromkeys(fixed, 0)
    classes: set[int] = set()
    for group in sorted(order, key=lambda g: part[g] > 0):
        if new := {labels[row] for row in members[group]} - classes:
            classes |= new
            fixed.add(group)
            part[group] = 0

    for empty in sorted(set(range(len(shares))) - set(part.values())):
        held = Counter(part.values())
        spare = [group for group in order if group not in fixed and held[part[group]] > 1]
        if not spare:
            raise JouleRouteError(
                f"Too few rows: training needs {len(fixed):,} of the {len(order):,} independent "
                f"ones, to have each of {len(classes):,} classes and all that the model was "
                "trained on. That leaves too few to hold out. Add rows, or check --label-column."
            )
        part[max(spare, key=lambda group: held[part[group]])] = empty

    parts = np.array([part[group] for group in groups.tolist()])
    kept = np.array(held_out(texts, groups, seed))
    others = (kept[parts[kept] == number].tolist() for number in range(1, len(shares)))
    return [np.flatnonzero(parts == 0).tolist(), *others]


def held_out(texts: Sequence[Text], groups: np.ndarray, seed: int) -> list[int]:
    """As `one_of_each`, but drawn by the texts, so that the order of the rows does not matter."""
    copies: Counter[Text] = Counter()
    draws = []
    for text in texts:
        copies[text] += 1  # each copy has its own chance
        draws.append(_draw(seed, f"{copies[text]} {text}"))
    return _first_of_each(groups, np.argsort(draws))


def _draw(seed: int, key: str) -> float:
    """A number from 0 to 1 that looks random, and is the same on every machine."""
    return int.from_bytes(hashlib.sha256(f"{seed} {key}".encode()).digest()[:8]) / 2**64


def _connected(linked: list[list[str]]) -> np.ndarray:
    first: dict[str, int] = {}
    edges = [(row, first.setdefault(link, row)) for row, own in enumerate(linked) for link in own]
    ends = np.array(edges, dtype=np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(edges)), tuple(ends)), shape=(len(linked), len(linked)))
    return connected_components(graph, directed=False)[1]


def _first_of_each(groups: np.ndarray, order: np.ndarray) -> list[int]:
    return sorted(order[np.unique(groups[order], return_index=True)[1]].tolist())
