"""Which layer of one run is which of the other, when wrappers, compilers and exporters have renamed them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}

_Path = tuple[str, ...]


class Place(NamedTuple):
    model: str
    name: str

    def containers(self) -> Iterator["Place"]:
        ends = [0, *(at for at, letter in enumerate(self.name) if letter in "./")]
        return (Place(self.model, self.name[:end]) for end in ends if self.name)


def match_layers(a: Iterable[Place], b: Iterable[Place]) -> tuple[dict[Place, Place], dict[Place, Place]]:
    """For the layers of each run, the place under which they are compared."""
    models = _by_model(a), _by_model(b)
    found = [
        {Place(model, name): Place(model, name) for model in own for name in own[model]} for own in models
    ]
    for first, second in _pairs(*models):
        paths = max(product(_readings(models[0][first]), _readings(models[1][second])), key=_overlap)
        spelling = {path: name for own in paths[::-1] for name, path in own.items() if _path(name) == path}
        for side, model in enumerate((first, second)):
            for name, path in _folded(paths[side], set(paths[1 - side].values())):
                found[side][Place(model, name)] = Place(first, spelling.get(path, ".".join(path)))
    return found[0], found[1]


def _by_model(places: Iterable[Place]) -> dict[str, set[str]]:
    models: defaultdict[str, set[str]] = defaultdict(set)
    for model, name in places:
        models[model].add(name)
    return dict(models)


def _pairs(a: dict[str, set[str]], b: dict[str, set[str]]) -> Iterator[tuple[str, str]]:
    """Models of one name, then those with the most layer names in common, then the only two left."""
    yield from ((model, model) for model in a if model in b)
    left = sorted(set(a) - set(b)), sorted(set(b) - set(a))
    shared = {
        (first, second): max(map(_overlap, product(_readings(a[first]), _readings(b[second]))))
        for first, second in product(*left)
    }
    for first, second in sorted(shared, key=lambda pair: -shared[pair]):
        if shared[first, second] and first in left[0] and second in left[1]:
            left[0].remove(first)
            left[1].remove(second)
            yield first, second
    # A loss is a model without parts too, so that needs to be all that a run has.
    firsts, seconds = (
        [model for model in own if len(models) == 1 or models[model] != {""}]
        for own, models in zip(left, (a, b), strict=True)
    )
    if len(firsts) == len(seconds) == 1:
        yield firsts[0], seconds[0]


def _path(name: str) -> _Path:
    return tuple(part for part in name.replace("/", ".").split(".") if part and part not in _WRAPPERS)


def _readings(names: set[str]) -> list[dict[str, _Path]]:
    """The paths as they are, and without each wrapper that holds all of them, such as DDP's `module`."""
    readings = [{name: _path(name) for name in sorted(names)}]
    while len({path[0] for path in readings[-1].values() if path}) == 1:
        readings.append({name: path[1:] for name, path in readings[-1].items()})
    return readings


def _overlap(pair: tuple[dict[str, _Path], dict[str, _Path]]) -> int:
    return len((set(pair[0].values()) & set(pair[1].values())) - {()})


def _folded(paths: dict[str, _Path], others: set[_Path]) -> Iterator[tuple[str, _Path]]:
    """Where the other run sees a layer only as a whole, such as a compiled block, its parts count as it."""
    wholes = others - {path[:length] for path in others for length in range(len(path))}
    for name, path in paths.items():
        yield name, next((path[:length] for length in range(len(path)) if path[:length] in wholes), path)
