"""Lists, tuples and dicts, nested, as a user's function takes and gives them."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Tree: TypeAlias = Any  # a leaf, or a container of trees
Path: TypeAlias = tuple[Hashable, ...]


@dataclass(frozen=True)
class Place:
    """Stands for a leaf that is kept apart from its tree."""

    number: int


def packed(container: type, items: list[object]) -> Tree:
    return container(*items) if getattr(container, "_fields", None) else container(items)


def keyed(like: object, items: list[tuple[Hashable, object]]) -> Tree:
    return OrderedDict(items) if isinstance(like, OrderedDict) else dict(items)


def mapped(tree: Tree, change: Callable[[Any], object], leaf_type: type | None = None) -> Tree:
    """With each leaf changed, in order."""
    if isinstance(tree, (list, tuple)) and type(tree) is not leaf_type:
        return packed(type(tree), [mapped(item, change, leaf_type) for item in tree])
    if isinstance(tree, dict):
        return keyed(tree, [(key, mapped(item, change, leaf_type)) for key, item in tree.items()])
    return change(tree)


def by_path(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves in order, each after its keys and positions."""
    if not isinstance(tree, (list, tuple, dict)):
        yield path, tree
        return
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from by_path(item, (*path, key))


def leaves(tree: Tree) -> list[Any]:
    return [leaf for _, leaf in by_path(tree)]


def parted(tree: Tree, is_wanted: Callable[[Any], object]) -> tuple[Tree, list[Any]]:
    """A skeleton, which has a `Place` for each wanted leaf; and those leaves."""
    found: list[Any] = []

    def place(leaf: object) -> object:
        if not is_wanted(leaf):
            return leaf
        found.append(leaf)
        return Place(len(found) - 1)

    return mapped(tree, place), found


def filled(skeleton: Tree, items: Sequence[object]) -> Tree:
    return mapped(skeleton, lambda leaf: items[leaf.number] if type(leaf) is Place else leaf)
