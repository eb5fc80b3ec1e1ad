"""Static checks of the package's import order and its use of private upstream APIs."""

import ast
import importlib.util
from pathlib import Path

import pytest

PACKAGE = "keras_repsu"
ROOT = Path(__file__).parents[1]
# A component may import from its own tier and from later ones.
TIERS = (
    ("__init__",),
    ("_transforms", "_inspection", "_export"),
    ("ops", "layers"),
    ("_formulas", "_tensor_conversion"),
    ("_execution",),
    ("_compat",),
    ("_formatting", "_name_matching", "_registration", "_types", "_validation"),
)
TIER_INDICES = {component: index for index, tier in enumerate(TIERS) for component in tier}
INTERNAL_MODULES = ("keras.src", "tensorflow.python", "jax.interpreters", "jax.lib", "jaxlib")
NAMEDTUPLE_MEMBERS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
ATTRIBUTE_FUNCTIONS = {"getattr", "hasattr", "setattr", "delattr"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_unstable_path(dotted_name):
    if dotted_name.partition(".")[0] == PACKAGE:
        return False
    return any(f"{dotted_name}.".startswith(f"{module}.") for module in INTERNAL_MODULES) or any(
        is_private(part) or "experimental" in part for part in dotted_name.split(".")
    )


def get_function_name(node):
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "id", None) or getattr(node.func, "attr", None)


def get_string_argument(call, index):
    value = getattr(call.args[index], "value", None) if index < len(call.args) else None
    return value if isinstance(value, str) else ""


def list_imports(node, package=PACKAGE):
    """Returns `(bound name, dotted name)` for each name that `node` imports."""
    if isinstance(node, ast.Import):
        return [(alias.asname or alias.name, alias.name) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        return [(alias.asname or alias.name, f"{module}.{alias.name}") for alias in node.names]
    if get_function_name(node) == "import_module" and (module := get_string_argument(node, 0)):
        return [(None, importlib.util.resolve_name(module, package))]
    return []


def resolve_attribute(node, imports):
    """Returns the dotted name of an attribute chain that starts at an import, or else ""."""
    if isinstance(node, ast.Attribute):
        parent = resolve_attribute(node.value, imports)
        return parent and f"{parent}.{node.attr}"
    return imports.get(node.id, "") if isinstance(node, ast.Name) else ""


def collect_defined_names(trees):
    """Returns the names of functions, classes, variables and attributes set on `self` or `cls`."""
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.Name(name, ast.Store()):
                names.add(name)
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                names.add(name)
    return names


def find_unstable_accesses(tree, own_names, nodes=None):
    """Returns `(line, name)` for each private or experimental upstream access in `nodes`.

    The type of an object is unknown, so a private attribute that is not in `own_names` counts.
    """
    imports = dict(pair for node in ast.walk(tree) for pair in list_imports(node))
    accesses = set()
    for node in ast.walk(tree) if nodes is None else nodes:
        paths = [path for _, path in list_imports(node)] + [resolve_attribute(node, imports)]
        attribute = node.attr if isinstance(node, ast.Attribute) else ""
        if get_function_name(node) in ATTRIBUTE_FUNCTIONS:
            attribute = get_string_argument(node, 1)
        if attribute not in own_names and attribute not in NAMEDTUPLE_MEMBERS:
            paths.append(attribute)
        accesses.update((node.lineno, path) for path in paths if is_unstable_path(path))
    return sorted(accesses)


def walk_import_time_nodes(node):
    yield node
    if not isinstance(node, ast.FunctionDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from walk_import_time_nodes(child)


def find_upward_imports(tree, path):
    """Returns the imports of the module at `path` that refer to an earlier tier."""
    tier_index = TIER_INDICES.get(get_component(path), 0)
    upward_imports = []
    for node in ast.walk(tree):
        for _, name in list_imports(node, ".".join(path.parent.parts)):
            package, component, *_ = f"{name}.__init__".split(".")
            if package == PACKAGE and TIER_INDICES.get(component, 0) < tier_index:
                upward_imports.append(name)
    return upward_imports


def get_component(path):
    return path.parts[1].removesuffix(".py")


@pytest.fixture(scope="module")
def trees():
    paths = sorted((ROOT / PACKAGE).rglob("*.py"))
    assert paths
    return {path.relative_to(ROOT): ast.parse(path.read_text("utf-8")) for path in paths}


def test_every_component_has_a_tier(trees):
    assert set(map(get_component, trees)) == set(TIER_INDICES)


def test_imports_follow_tier_order(trees):
    violations = [
        f"{path}: {name}"
        for path, tree in trees.items()
        for name in find_upward_imports(tree, path)
    ]
    assert not violations, "\n".join(violations)


def test_unstable_upstream_apis_are_used_only_in_compat(trees):
    outside_compat = {path: tree for path, tree in trees.items() if "_compat" not in path.parts}
    own_names = collect_defined_names(outside_compat.values())
    violations = [
        f"{path}:{line}: {name}"
        for path, tree in outside_compat.items()
        for line, name in find_unstable_accesses(tree, own_names)
    ]
    assert not violations, "\n".join(violations)


def test_compat_uses_no_unstable_api_at_import_time(trees):
    violations = [
        f"{path}:{line}: {name}"
        for path, tree in trees.items()
        if "_compat" in path.parts
        for line, name in find_unstable_accesses(
            tree, collect_defined_names([tree]), walk_import_time_nodes(tree)
        )
    ]
    assert not violations, "\n".join(violations)


@pytest.mark.parametrize(
    ("source", "is_violation"),
    [
        ("model._functional", True),
        ("self._flatten_layers()", True),
        ("getattr(x, '_keras_mask', None)", True),
        ("layer._locked = True", True),
        ("import tensorflow as tf; tf.lite.experimental.Analyzer", True),
        ("converter.experimental_new_quantizer", True),
        ("import torch; _C = torch._C", True),
        ("import keras; keras.src.backend", True),
        ("from keras.src import backend", True),
        ("from jax import experimental", True),
        ("import jax._src.core", True),
        ("importlib.import_module('torch._dynamo')", True),
        ("self._cache = {}; other._cache", False),
        ("from keras_repsu._compat import keras_graph", False),
        ("import keras; keras.__version__; row._replace(x=1)", False),
    ],
)
def test_scanner_detects_unstable_access(source, is_violation):
    tree = ast.parse(source)
    assert bool(find_unstable_accesses(tree, collect_defined_names([tree]))) == is_violation


@pytest.mark.parametrize(
    ("source", "is_violation"),
    [
        ("from keras_repsu.layers.base import LearnableLayer", True),
        ("from keras_repsu import RePSU", True),
        ("import keras_repsu", True),
        ("def load():\n    from .. import _export", True),
        ("from keras_repsu import _execution", False),
        ("from . import pasa", False),
    ],
)
def test_scanner_detects_upward_import(source, is_violation):
    path = Path(PACKAGE, "_formulas/example.py")
    assert bool(find_upward_imports(ast.parse(source), path)) == is_violation
