"""The rules of docs/architecture.md that a change can break without failing anything else."""

import ast
import re

import networkx
import pytest
import torch

from engram.kernels.registry import DECLARATIONS
from tests import processes

PACKAGE = processes.ROOT / "engram"
LAYERS = "kernels", "dispatch", "functional", "modules"  # from the bottom up
# The mixer holds the gate, and a serving step continues the mixer and the lookup.
BUILDS_ON = {"mixer": {"gate"}, "pool": {"gate", "mixer", "lookup"}}


def nodes_of(path):
    return ast.walk(ast.parse(path.read_bytes()))


def imports_of(path):
    """As dotted text: at the top, in a function, for type checkers, or by a string that starts with a module's name."""
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and re.search("import_module|resolve_name|__import__", ast.unparse(node.func)):
            yield from re.findall(r"^f?'(\w+(?:\.\w+)+)['.:]", ast.unparse(node.args[0]))


def names_used(path):
    """Each import and each chain of attributes."""
    yield from imports_of(path)
    yield from (ast.unparse(node) for node in nodes_of(path) if isinstance(node, ast.Attribute))


def members_of(path):
    """The methods that a file defines, and the attributes that it reads but never sets."""
    nodes = list(nodes_of(path))
    members = (each for node in nodes if isinstance(node, ast.ClassDef) for each in node.body)
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    return {each.name for each in members if isinstance(each, ast.FunctionDef)} | {
        each.attr for each in attributes
    } - own


def test_one_file_holds_every_private_name_of_torch():
    private = re.compile(r"torch(\.\w+)*\._[^_]")
    users = {path.name for path in PACKAGE.rglob("*.py") if any(map(private.match, names_used(path)))}
    assert users == {"torch_private.py"}


def test_outside_that_file_only_two_private_methods_are_overridden_or_called():
    """PyTorch has no public way to follow `.to()`, or to check a `state_dict` before any of it is written."""
    module = torch.nn.Embedding(1, 1)
    objects = module, module.weight, torch.optim.SGD(module.parameters()), torch.autograd.Function
    private = {name for each in objects for name in dir(each) if re.match("_[^_]", name)}
    used = {name for path in PACKAGE.rglob("*.py") if path.name != "torch_private.py" for name in members_of(path)}
    assert used & private == {"_apply", "_load_from_state_dict"}


def test_no_modules_import_each_other():
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def module_of(name):
        return name if name in paths or not name else module_of(name.rpartition(".")[0])

    graph = networkx.DiGraph((name, module_of(each)) for name, path in paths.items() for each in imports_of(path))
    assert [each for each in networkx.strongly_connected_components(graph) if len(each) > 1] == []


def test_exporting_is_asked_in_the_way_that_torch_2_10_answers_truly():
    users = {path.name for path in PACKAGE.rglob("*.py") if "torch.compiler.is_exporting" in names_used(path)}
    assert users == {"torch_private.py"}


@pytest.mark.parametrize("level", range(len(LAYERS)), ids=LAYERS)
def test_imports_point_down(level):
    allowed = {
        *LAYERS[: level + 1],
        "torch_private",
        "validation",
        "config",
        *["migrations"] * (LAYERS[level] == "modules"),
    }
    names = {name for path in (PACKAGE / LAYERS[level]).rglob("*.py") for name in names_used(path)}
    assert {name.split(".")[1] for name in names if name.startswith("engram.")} - allowed == set()


def test_an_op_borrows_only_from_those_that_it_builds_on():
    ops = {spec.__module__.split(".")[2] for spec in DECLARATIONS}
    for folder in *ops, "shared":
        names = [name for path in (PACKAGE / "kernels" / folder).rglob("*.py") for name in imports_of(path)]
        used = {name.split(".")[2] for name in names if name.startswith("engram.kernels.")}
        assert (used & ops) - {folder} == BUILDS_ON.get(folder, set()), folder


def test_the_back_ends_name_no_op():
    folders = {spec.__module__.split(".")[2] for spec in DECLARATIONS}
    names = [f"kernels.{folder}" for folder in folders] + [spec.__name__ for spec in DECLARATIONS]
    names += [declaration.name for declaration in DECLARATIONS.values()]
    pattern = re.compile(rf"\b({'|'.join(map(re.escape, names))})\b")
    files = [path for path in (PACKAGE / "kernels/backends").rglob("*") if path.suffix in (".py", ".h")]
    assert files
    assert not [(path.name, found) for path in files for found in pattern.findall(path.read_text())]


@pytest.mark.slow
def test_importing_runs_no_op_and_loads_no_toolchain():
    script = """
import sys, torch
with torch.autograd.profiler.profile() as profile:
    import engram
ops = {event.name for event in profile.function_events}
assert not ops, ops
assert not {"tilelang", "torch_npu", "transformers", "torch._dynamo"} & set(sys.modules)
"""
    processes.run("-c", script)
