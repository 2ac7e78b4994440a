"""Users' expressions. They are parsed and checked against an allowlist of syntax nodes, and never executed as code."""

import ast
import keyword
import math
import operator
import unicodedata
import warnings
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from raysample.errors import InputError, format_suggestion
from raysample.lanes import FUNCTIONS, Value, as_value, evaluate_values, sum_terms
from raysample.limits import MAX_NESTING_DEPTH, MAX_TEXT_LENGTH
from raysample.space.exponentials import compute_logarithm, compute_ratio

Quantities = Mapping[str, Any]  # each a Value or an array of them, or under "name()" a function of literals
COORDINATES_KEY = "all coordinates"  # the key of a continuous model's coordinate list; no expression can reference it
GRADIENT_KEY = "all slopes"  # the key of the energy gradient, supplied by dynamics where `gradient` cannot derive it

_OPERATORS: dict[type, Callable[[Value, Value], Value]] = {
    ast.Mult: operator.mul,
    ast.Div: compute_ratio,
    ast.Pow: operator.pow,
    ast.Mod: operator.mod,
}


def check_name(name: str) -> str:
    """Return `name` if it is a valid identifier in an expression. Otherwise raise `InputError`."""
    if not name.isidentifier() or keyword.iskeyword(name) or name != unicodedata.normalize("NFKC", name):
        raise InputError(f"{name!r} cannot be used in an expression; use letters, digits and _, and no Python keyword")
    if name in ("pi", "energy"):
        raise InputError(f"the name {name!r} is taken by a built-in quantity")
    return name


class Expression:
    """A parsed expression. `key` is its config key, which prefixes error messages."""

    def __init__(self, text: str, key: str = "") -> None:
        self._prefix = f"{key}: " if key else ""
        if len(text) > MAX_TEXT_LENGTH:
            raise self._create_error(f"an expression may have at most {MAX_TEXT_LENGTH:,} characters")
        lines = text.replace("−", "-").splitlines()
        self.text = " ".join(word for line in lines for word in line.partition("#")[0].split())
        if "^" in self.text:
            raise self._create_error("write powers with **, not ^")
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tree = ast.parse(self.text, mode="eval").body
        except SyntaxError as error:
            start = max((error.offset or len(self.text)) - 20, 0)
            raise self._create_error(
                f"cannot read the expression near {self.text[start : start + 40]!r}: {error.msg}"
            ) from None
        except RecursionError, MemoryError, ValueError:
            raise self._create_error(
                "the expression is too deeply nested; parenthesize a long sum in groups of 500 terms"
            ) from None

    @property
    def name(self) -> str | None:
        """The identifier, if the expression is a single identifier."""
        return self._tree.id if isinstance(self._tree, ast.Name) else None

    def __call__(self, quantities: Quantities) -> Value:
        return self._evaluate_node(self._tree, quantities, 0)

    def _create_error(self, message: str) -> InputError:
        return InputError(self._prefix + message)

    def _evaluate_node(self, node: ast.expr, quantities: Quantities, depth: int) -> Value:
        if depth > MAX_NESTING_DEPTH:
            raise self._create_error(f"an expression may be nested at most {MAX_NESTING_DEPTH} deep")

        def visit_child(child: ast.expr) -> Value:
            return self._evaluate_node(child, quantities, depth + 1)

        match node:
            case ast.Constant(value=int() | float() as number) if not isinstance(number, bool) and number < 1e308:
                return as_value(number)
            case ast.Name(id=name):
                return self._require_scalar(name, self._get_quantity(name, quantities))
            case ast.Subscript(value=ast.Name(id=name), slice=index):
                return self._get_element(name, self._get_quantity(name, quantities), index)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                return -visit_child(operand) if isinstance(sign, ast.USub) else visit_child(operand)
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                terms = []  # a long sum parses to a deep tree, but does not count toward `depth`
                while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
                    terms.append(visit_child(node.right) if isinstance(node.op, ast.Add) else -visit_child(node.right))
                    node = node.left
                return sum_terms([visit_child(node), *reversed(terms)])
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](visit_child(left), visit_child(right))
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if f"{name}()" in quantities:
                return self._call_model_function(name, quantities[f"{name}()"], args)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                if name not in FUNCTIONS:
                    function_names = [*FUNCTIONS, *(key.removesuffix("()") for key in quantities if key.endswith("()"))]
                    raise self._create_error(f"unknown function {name!r}. {format_suggestion(name, function_names)}")
                return self._call_function(name, [visit_child(arg) for arg in args])
        segment = ast.get_source_segment(self.text, node) or ""
        raise self._create_error(
            f"{segment[:60]!r} is not allowed in an expression, which has only arithmetic and functions"
        )

    def _get_quantity(self, name: str, quantities: Quantities) -> Any:
        if name == "pi":
            return as_value(math.pi)
        if name not in quantities:
            raise self._create_error(f"unknown name {name!r}. {format_suggestion(name, [*quantities, 'pi'])}")
        return quantities[name]

    def _require_scalar(self, name: str, quantity: Any) -> Value:
        if not isinstance(quantity, Value):
            raise self._create_error(f"{name!r} is an array; index it, as in {name}[{', '.join('0' * quantity.ndim)}]")
        return quantity

    def _get_element(self, name: str, quantity: Any, index: ast.expr) -> Value:
        index_nodes = index.elts if isinstance(index, ast.Tuple) else [index]
        indices = [node.value for node in index_nodes if isinstance(node, ast.Constant) and type(node.value) is int]
        shape = getattr(quantity, "shape", ())
        if not len(indices) == len(index_nodes) == len(shape) or any(n >= shape[i] for i, n in enumerate(indices)):
            raise self._create_error(f"{name!r} has shape {shape}; index it with integer literals that count from 0")
        return self._require_scalar(name, quantity[tuple(indices)])

    def _call_model_function(self, name: str, function: Callable[..., Value], args: list[ast.expr]) -> Value:
        try:
            literals = [ast.literal_eval(arg) for arg in args]
        except ValueError, TypeError:
            raise self._create_error(f"{name} takes only numeric literals, quoted names, and lists of those") from None
        try:
            return function(*literals)
        except InputError as error:
            raise self._create_error(str(error)) from None

    def _call_function(self, name: str, args: list[Value]) -> Value:
        if name in ("min", "max") and len(args) > 1:
            return reduce(FUNCTIONS[name], args)
        arity = 2 if name in ("atan2", "min", "max") else 1
        if len(args) != arity:
            raise self._create_error(f"{name} takes {arity} argument{'s' * (arity > 1)}, not {len(args)}")
        return compute_logarithm(*args) if name == "log" else FUNCTIONS[name](*args)


def evaluate_constant(text: str) -> float:
    """Evaluate a constant expression such as "2*pi"."""
    return float(evaluate_values([Expression(text)({})])[0])
