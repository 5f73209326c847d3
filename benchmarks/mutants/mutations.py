"""The faults that can be planted in a file, and a seeded sample of them.

Annotations, docstrings, asserts, imports and a function's closing `return None` are not behaviour.
Text stays as it is, and so do tuning constants: the sizes of caches, and a module's private numbers
other than times, whose names end in `_S`. Statements are dropped only inside functions, since
elsewhere they are definitions.
"""

import ast
import copy
import difflib
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

_PAIRS: list[tuple[type[ast.AST], type[ast.AST]]] = [
    (ast.Lt, ast.LtE), (ast.Gt, ast.GtE), (ast.Eq, ast.NotEq), (ast.Is, ast.IsNot),
    (ast.In, ast.NotIn), (ast.And, ast.Or), (ast.Add, ast.Sub), (ast.Mult, ast.Div),
    (ast.BitOr, ast.BitAnd),
]  # fmt: skip
_OPERATORS: dict[type[ast.AST], type[ast.AST]] = {
    **dict(_PAIRS),
    **{other: one for one, other in _PAIRS},
    ast.FloorDiv: ast.Mult,
    ast.Mod: ast.Mult,
    ast.Pow: ast.Mult,
}
_CALLS = {"min": "max", "any": "all", "minimum": "maximum"}
_CALLS |= {other: one for one, other in _CALLS.items()}
_DROPPED = (
    ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Delete, ast.Return, ast.Raise,
    ast.Break, ast.Continue,
)  # fmt: skip
_CACHES = ("LRUCache", "lru_cache")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Mutant(NamedTuple):
    path: Path
    source: bytes
    start: int
    end: int
    replacement: bytes
    """It has as many lines as what it replaces."""
    kind: str
    lines: range | None
    """A test has to run one of these to notice it. None if it takes effect on import."""

    @property
    def mutated(self) -> bytes:
        return self.source[: self.start] + self.replacement + self.source[self.end :]

    @property
    def diff(self) -> str:
        before, after = (text.decode().splitlines() for text in (self.source, self.mutated))
        changed = list(difflib.unified_diff(before, after, n=0))[3:]
        line = self.source.count(b"\n", 0, self.start) + 1
        shown = (f"{each[0]} {each[1:].strip()}" for each in changed if each[1:].strip())
        return "\n".join([f"{self.path}:{line}: {self.kind}", *shown])


def mutants_of(path: Path) -> Iterator[Mutant]:
    source = path.read_bytes()
    offsets = [0, 0, *accumulate(map(len, source.splitlines(keepends=True)))]
    for node, lines in _behaviour(ast.parse(source), None):
        for kind, old, new in _changes(node, in_function=lines is not None):
            last = old.end_lineno or old.lineno
            start = offsets[old.lineno] + old.col_offset
            end = offsets[last] + (old.end_col_offset or 0)
            text = ast.unparse(new) + "\n" * (last - old.lineno)
            text = f"({text})" if isinstance(new, ast.expr) else text
            yield Mutant(path, source, start, end, text.encode(), kind, lines)


def sample(mutants: Iterable[Mutant], seed: int, size: int) -> list[Mutant]:
    """Each is drawn by a hash of its own text, so an edit elsewhere changes the sample little."""
    seen, lots = Counter[object](), {}
    for mutant in mutants:
        text = str(mutant.path), mutant.source[mutant.start : mutant.end], mutant.replacement
        seen[text] += 1
        lots[hashlib.sha256(repr((seed, text, seen[text])).encode()).digest()] = mutant
    drawn: list[Mutant] = []
    for lot in sorted(lots):
        if len(drawn) < size and _compiles(lots[lot]):
            drawn.append(lots[lot])
    return sorted(drawn, key=lambda mutant: (mutant.path, mutant.start))


def _compiles(mutant: Mutant) -> bool:
    try:
        compile(mutant.mutated, mutant.path, "exec")
    except SyntaxError:
        return False
    return True


def _behaviour(parent: ast.AST, lines: range | None) -> Iterator[tuple[ast.AST, range | None]]:
    """Each node, with the lines of its statement if that is in a function."""
    annotations = getattr(parent, "annotation", None), getattr(parent, "returns", None)
    for node in ast.iter_child_nodes(parent):
        if node in annotations or _is_inert(node) or _is_tuning(node):
            continue
        if isinstance(parent, _FUNCTIONS) and node is parent.body[-1] and _returns_none(node):
            continue
        own = lines
        if isinstance(node, ast.stmt) and (lines or isinstance(parent, _FUNCTIONS)):
            own = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        yield node, own
        yield from _behaviour(node, own)


def _is_inert(node: ast.AST) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_cache = isinstance(node, ast.Call) and ast.unparse(node.func) in _CACHES
    return is_docstring or is_cache or isinstance(node, ast.Assert | ast.JoinedStr)


def _returns_none(node: ast.AST) -> bool:
    return isinstance(node, ast.Return) and ast.unparse(node) == "return None"


def _is_tuning(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Assign) and node.col_offset == 0):
        return False
    names = ast.unparse(node.targets[0]).strip("()").split(", ")
    values = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]
    return all(isinstance(value, ast.Constant) for value in values) and all(
        name.startswith("_") and not name.endswith("_S") for name in names
    )


def _changes(
    node: ast.AST, *, in_function: bool
) -> Iterator[tuple[str, ast.stmt | ast.expr, ast.AST]]:
    """The kind of each change, the node that it replaces, and the new one."""
    if in_function and isinstance(node, _DROPPED):
        yield "dropped statement", node, ast.Pass()
    match node:
        case ast.Compare():
            for at, op in enumerate(node.ops):
                ops = [*node.ops[:at], _OPERATORS[type(op)](), *node.ops[at + 1 :]]
                yield "comparison", node, _with(node, ops=ops)
        case ast.BoolOp(op=op):
            yield "boolean operator", node, _with(node, op=_OPERATORS[type(op)]())
        case ast.BinOp(op=op) | ast.AugAssign(op=op) if type(op) in _OPERATORS:
            yield "arithmetic", node, _with(node, op=_OPERATORS[type(op)]())
        case ast.UnaryOp(op=op):
            yield "arithmetic" if isinstance(op, ast.USub) else "negation", node, node.operand
        case ast.Call(func=ast.Name(id=name) as func) if name in _CALLS:
            yield "swapped call", func, _with(func, id=_CALLS[name])
        case ast.Call(func=ast.Attribute(attr=name) as method) if name in _CALLS:
            yield "swapped call", method, _with(method, attr=_CALLS[name])
        case ast.Constant(value=bool(value)):
            yield "constant", node, ast.Constant(not value)
        case ast.Constant(value=int(number) | float(number)):
            yield "constant", node, ast.Constant(number + 1)
        case ast.If(test=test) | ast.IfExp(test=test) | ast.While(test=test):
            yield from _negated([test])
        case ast.comprehension(ifs=tests):
            yield from _negated(tests)


def _negated(tests: list[ast.expr]) -> Iterator[tuple[str, ast.expr, ast.AST]]:
    """Those that no other change negates."""
    for test in tests:
        ops = test.ops if isinstance(test, ast.Compare) else [ast.Lt()]
        ordering = any(isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for op in ops)
        if ordering and not isinstance(test, ast.UnaryOp | ast.Constant):
            yield "negation", test, ast.UnaryOp(ast.Not(), test)


def _with(node: ast.AST, **fields: object) -> ast.AST:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed
