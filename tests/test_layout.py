import ast
from pathlib import Path

import pytest

import hookscope

PACKAGE = Path(hookscope.__file__).parent
ORDER = [
    "core",
    "model",
    "text",
    "hooks",
    "engine",
    "store",
    "analysis",
    "api",
    "explain",
    "study",
    "report",
    "bench",
    "cli",
]


def imported_folders(source):
    """Imports within functions count too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            for alias in node.names:
                parts = [*getattr(node, "module", "").split("."), *alias.name.split(".")]
                top, folder, *_ = [*filter(None, parts), None]
                if top == "hookscope" and folder in ORDER:
                    yield folder


@pytest.mark.parametrize(
    "line", ["import hookscope.cli.parser", "from hookscope import cli", "from hookscope.cli import x"]
)
def test_every_form_of_import_is_seen(line):
    assert list(imported_folders(f"def f():\n    {line}")) == ["cli"]


@pytest.mark.parametrize("folder", ORDER)
def test_a_folder_imports_only_from_those_before_it(folder):
    later = set(ORDER[ORDER.index(folder) + 1 :])
    found = {path.name: later & {*imported_folders(path.read_bytes())} for path in (PACKAGE / folder).rglob("*.py")}
    assert found and not {name: folders for name, folders in found.items() if folders}


def test_there_are_no_loose_modules():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ORDER)
