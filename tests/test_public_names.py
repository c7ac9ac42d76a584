"""What `help()` shows of every public name, and the examples in all docstrings."""

import dataclasses
import doctest
import importlib
import inspect
import re

import pytest

import brgpu
from tests.helpers import ROOT

SOURCES = [*(ROOT / "brgpu").rglob("*.py"), *(ROOT / "kernels").glob("*.py")]
WITH_EXAMPLES = sorted(
    "brgpu." + ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("brgpu.")
    for path in SOURCES
    if ">>> " in path.read_text()
)


def overrides_a_library(cls, name):
    """Lightning's and torch's hooks are documented there."""
    return any(name in vars(base) for base in cls.__mro__ if "brgpu" not in base.__module__)


def public_callables():
    for name in brgpu.__all__:
        value = getattr(brgpu, name)
        yield pytest.param(value, id=name)
        for attribute in dir(value) if inspect.isclass(value) else ():
            member = getattr(value, attribute)
            is_public = not attribute.startswith("_") and not overrides_a_library(value, attribute)
            if is_public and inspect.isroutine(member) and callable(member):
                yield pytest.param(member, id=f"{name}.{attribute}")


@pytest.mark.parametrize("value", list(public_callables()))
def test_every_argument_is_typed_and_described(value):
    text = inspect.getdoc(value)
    assert text
    if inspect.isclass(value):
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            assert not [name for name in names if not re.search(rf"\b{name}\b", text)]
        if "__init__" not in vars(value):
            return
        text += inspect.getdoc(value.__init__) or ""
    parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    for parameter in parameters:
        assert not re.fullmatch(r"(typing\.)?Any( \| None)?", str(parameter.annotation))
        assert re.search(rf"\b{parameter.name}\b", text), parameter.name
    assert not parameters or "Args:" in text or "Attributes:" in text


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_in_docstrings_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(name.removesuffix(".__init__"))
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
