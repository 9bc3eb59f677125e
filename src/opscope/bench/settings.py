"""The keys of a config, and the values that each takes as people spell them."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opscope.bench.case import MODES
from opscope.errors import OpscopeError

_LARGEST_COUNT = 10**7
_MOST_THREADS = 4096
_REMARKS = ("_", "#", "//", "$")  # how keys begin that stand in for comments in JSON
_MAY_BE_NULL = ("threads", "input_shape", "data")  # where null can only mean the default
_OTHER_KEYS = {
    "batch": "batch_size",
    "context": "dev",
    "ctx": "dev",
    "dataset": "data",
    "device": "dev",
    "image_shape": "input_shape",
    "model": "network",
    "output": "out_dir",
    "precision": "dtype",
    "shape": "input_shape",
    "warmup": "dry_run",
}


def read_settings(config: Mapping[str, Any], problems: list[str]) -> dict[str, list[Any]]:
    """Each key's values, without repeats. What is wrong goes to `problems`, so that one run names it all."""
    keys = {_squeezed(key): key for key in _PARSERS}
    settings: dict[str, list[Any]] = {}
    for written, value in config.items():
        key = keys.get(_squeezed(written))
        if (value is None and key in _MAY_BE_NULL) or (key is None and written.strip().startswith(_REMARKS)):
            continue
        if key is None:
            hint = _OTHER_KEYS.get(written.strip().lower()) or nearest(written, _PARSERS)
            problems.append(
                f"there is no key {_shown(written)}.{f' Did you mean {hint!r}?' if hint else ''} "
                f"The keys are {', '.join(_PARSERS)}."
            )
            continue
        try:
            values = list(dict.fromkeys(map(_PARSERS[key], _swept(key, value))))
        except OpscopeError as error:
            problems.append(f"{key} {error}")
            settings.setdefault(key, [])
            continue
        if settings.setdefault(key, values) != values:
            problems.append(f"{key} is given twice. To sweep it, give it one list.")
    return settings


def nearest(word: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    squeezed = {_squeezed(name): name for name in names}
    close = difflib.get_close_matches(_squeezed(word[:200]), squeezed, 1, cutoff)
    return squeezed[close[0]] if close else None


def _squeezed(word: str) -> str:
    return re.sub(r"[\s_-]", "", word.lower())


def _shown(value: object) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def _swept(key: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        return [value]
    if not value:
        raise OpscopeError("is an empty list. Give it a value, or leave it out.")
    if key == "input_shape" and all(re.fullmatch(r"\s*[\d.-]+\s*", str(item)) for item in value):
        return [value]
    if key == "out_dir" and len(value) > 1:
        raise OpscopeError("cannot be swept. Give one folder.")
    return value


def _count(least: int, most: int = _LARGEST_COUNT) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        # "1.000" is a thousand to some and one to others.
        found = re.fullmatch(r"\+?([0-9]{1,18})(?:\.00?)?", str(value).strip())
        if not found or not least <= int(found[1]) <= most:
            raise OpscopeError(
                f"is a whole number from {least} to {most:,}, or a list of them; not {_shown(value)}."
            )
        return int(found[1])

    return parse


def _choice(names: Iterable[str], **others: str) -> Callable[[Any], str]:
    meanings = {name: name for name in names}

    def parse(value: Any) -> str:
        word = str(value).strip().lower().removeprefix("torch.")
        if found := (meanings | others).get(word):
            return found
        close = nearest(word, meanings)
        hint = f" Did you mean {close!r}?" if close else ""
        raise OpscopeError(f"is {' or '.join(map(repr, meanings))}; not {_shown(value)}.{hint}")

    return parse


def _switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "1.0", "false", "no", "off", "0", "0.0"):
        raise OpscopeError(f"is true or false; not {_shown(value)}.")
    return word in ("true", "yes", "on", "1", "1.0")


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or re.search("[\0\ud800-\udfff]", value):
        raise OpscopeError(f"is a name or a path, in quotes; not {_shown(value)}.")
    return value.strip()


def _data(value: Any) -> str:
    return "random" if _text(value).lower() == "random" else _text(value)


def _shape(value: Any) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x×]\s*|\s+", value.strip("()[] ").lower()) if isinstance(value, str) else value
    try:
        if shape := tuple(map(_count(1), sizes if isinstance(sizes, list) else [sizes])):
            return shape
    except OpscopeError:
        pass
    raise OpscopeError(f"is the shape of one sample, such as [3, 224, 224]; not {_shown(value)}.")


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "test": _choice(["profile"]),
    "network": _text,
    "mode": _choice(MODES, eager="imperative"),
    "train": _switch,
    "batch_size": _count(1),
    "dev": _choice(["cpu", "gpu"], cuda="gpu"),
    "threads": _count(1, _MOST_THREADS),
    "dtype": _choice(
        ["float32", "float16", "bfloat16", "float64"],
        fp32="float32",
        fp16="float16",
        bf16="bfloat16",
        fp64="float64",
    ),
    "fusion": _choice(["keep", "split"]),
    "data": _data,
    "input_shape": _shape,
    "dry_run": _count(0),
    "iteration": _count(1),
    "out_dir": _text,
}
