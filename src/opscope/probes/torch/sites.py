"""What each line of a graph's generated code does, and for which modules."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

MARK = "# opscope: "

_KERNEL_CALL = re.compile(r"\s+((?:cpp|triton)_\w+?)(?:\.run)?\(")
_OPERATOR_CALL = re.compile(r"\s+(?:\w+ = )?(?:extern_kernels|torch\.ops|aten)\.")
_FUSED_NAME = re.compile(r"_fused_(\w+)_\d+$")

# The calls of modules around an operator, outermost first: each one's path, and which call of it this is.
Stack = tuple[tuple[str, int], ...]


class Site(NamedTuple):
    """One call of an operator or a fused kernel."""

    sources: list[str]
    stacks: dict[Stack, int]  # with the weight of each in its time
    call: str = ""  # its line of code, where it has no mark


class Listing(NamedTuple):
    sites: list[Site]
    lines: dict[int, int]  # the index of each line's site
    codes: list[CodeType]

    def sites_by_instruction(self) -> list[tuple[CodeType, list[int]]]:
        return [(code, list(self._instructions(code))) for code in self.codes]

    def _instructions(self, code: CodeType) -> Iterator[int]:
        for start, end, line in code.co_lines():
            yield from [self.lines.get(line or 0, -1)] * ((end - start) // 2)


def stack_of(node: Any) -> Stack:
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return tuple((str(path), _call_number(str(key))) for key, (path, _type) in modules.items())


def _call_number(key: str) -> int:
    _, separator, number = key.rpartition("@")
    return int(number) if separator and number.isdigit() else 0


def mark_for(loops: Iterable[tuple[Iterable[Any], int]], is_fused: bool) -> str:
    """A comment that says what a kernel was made from. It stays with the code in Inductor's cache.

    Each of its loops comes as the graph's nodes behind it and the bytes that it moves.
    """
    # A lone operator's nodes end with its own. Those before it made its inputs, in kernels of their own.
    own = slice(None) if is_fused else slice(-1, None)
    sources: set[str] = set()
    moved: defaultdict[Stack, float] = defaultdict(float)
    for nodes, size in loops:
        calls = _calls(nodes)
        working = ([node for node in calls if not node.target.is_view] or calls)[own]
        sources.update(_operator_name(node.meta.get("original_aten") or node.target) for node in working)
        if is_fused and not calls:  # a copy of an input into the layout that its user wants
            working = _calls(user for node in nodes for user in node.users)[:1]
        elif not any(map(stack_of, working)):
            # An operator that Inductor rewrote has lost its modules, but the views that feed it may have not.
            working = list(filter(stack_of, calls))[own] or working
        for node in working:
            moved[stack_of(node)] += max(size, 1) / len(working)
    weights = {stack: math.ceil(1000 * size / sum(moved.values())) for stack, size in moved.items()}
    return MARK + json.dumps([sorted(sources), sorted(weights.items())])


def _calls(nodes: Iterable[Any]) -> list[Any]:
    return sorted(node for node in nodes if node.op == "call_function" and hasattr(node.target, "is_view"))


def _operator_name(operator: Any) -> str:
    return str(operator.name()).partition(".")[0] if hasattr(operator, "name") else str(operator)


def list_fx_graph(module: Any) -> Listing:
    forward = vars(type(module))["forward"]
    listing = Listing([], {}, [getattr(forward, "func", forward).__code__])
    nodes = {node.name: node for node in module.graph.nodes if node.op in ("call_function", "call_method")}
    for number, line in enumerate(module.code.split("\n"), 1):
        node = nodes.get(line.partition(" = ")[0].partition(":")[0].strip())
        if node is not None and getattr(node.target, "__name__", "") != "getitem":
            listing.lines[number] = len(listing.sites)
            listing.sites.append(Site([], {stack_of(node): 1}))
    return listing


def list_inductor_graph(source: str, namespace: dict[str, Any]) -> Listing:
    """Without our marks, the names of kernels still tell their sources."""
    listing = Listing([], {}, list(_codes_in(namespace)))
    is_marked = MARK in source
    allocations: list[int] = []
    for number, line in enumerate(source.split("\n"), 1):
        if line.lstrip().startswith(MARK):
            sources, stacks = json.loads(line.lstrip().removeprefix(MARK))
            listing.sites.append(Site(sources, {tuple(map(tuple, stack)): n for stack, n in stacks}))
        elif not is_marked and (kernel := _KERNEL_CALL.match(line)):
            listing.sites.append(Site(_sources_in_name(kernel[1]), {}, line))
        elif not is_marked and _OPERATOR_CALL.match(line):
            listing.sites.append(Site([], {}, line))
        else:
            if " = empty_strided" in line:
                allocations.append(number)
            elif listing.sites:
                listing.lines[number] = len(listing.sites) - 1
            continue
        # A buffer is allocated just before the kernel that fills it.
        listing.lines.update(dict.fromkeys([*allocations, number], len(listing.sites) - 1))
        allocations.clear()
    return listing


def _codes_in(namespace: dict[str, Any]) -> Iterator[CodeType]:
    for value in list(namespace.values()):
        function = value.__func__ if isinstance(value, MethodType) else value
        if isinstance(function, FunctionType) and function.__globals__ is namespace:
            yield function.__code__


def _sources_in_name(kernel: str) -> list[str]:
    """Inductor joins the names with underscores, which they have inside them too."""
    fused = _FUSED_NAME.search(kernel)
    words = fused[1].split("_") if fused else []
    sources = []
    while words:
        length = next((n for n in range(len(words), 0, -1) if _is_operator("_".join(words[:n]))), 0)
        if length:
            sources.append("aten::" + "_".join(words[:length]))
        del words[: length or 1]
    return sources


def _is_operator(name: str) -> bool:
    # `add_` then `_to_copy` would read as well as `add` then `_to_copy`, and graphs hold no in-place ones.
    return (
        bool(name)
        and not name.endswith("_")
        and bool(torch._C._jit_get_schemas_for_operator(f"aten::{name}"))
    )
