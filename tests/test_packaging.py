"""brgpu is whole without the link brgpu/kernels, which git on Windows writes as a text file."""

import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.helpers import ROOT

WHERE = "from importlib.util import find_spec; print(find_spec('brgpu.kernels.chi2').origin)"


@pytest.fixture(params=["text file", "link"])
def clone(request, tmp_path):
    clone = tmp_path / "clone"
    skipped = shutil.ignore_patterns("__pycache__", "kernels")
    for folder in ("brgpu", "kernels"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=skipped)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    if request.param == "link":
        (clone / "brgpu/kernels").symlink_to("../kernels", target_is_directory=True)
    else:
        (clone / "brgpu/kernels").write_text("../kernels")
    return clone


def run(folder, code, *options):
    command = [sys.executable, *options, "-c", code]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def build(kind, folder):
    run(folder, f"from setuptools import build_meta; build_meta.build_{kind}('dist')")
    (built,) = (folder / "dist").iterdir()
    return built


def kernel_found_in(folder):
    """With -S, an installed brgpu cannot stand in for the one in `folder`."""
    return Path(run(folder, WHERE, "-S")).resolve()


def test_a_bare_checkout_finds_its_kernels(clone):
    assert kernel_found_in(clone) == (clone / "kernels/chi2.py").resolve()


def test_a_wheel_made_from_the_sdist_holds_every_file(clone, tmp_path):
    with tarfile.open(build("sdist", clone)) as sdist:
        sdist.extractall(tmp_path / "sdist", filter="data")
    (source,) = (tmp_path / "sdist").iterdir()
    with zipfile.ZipFile(build("wheel", source)) as wheel:
        wheel.extractall(tmp_path / "site")
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}

    expected = {f"brgpu/kernels/{path.name}" for path in (ROOT / "kernels").glob("*.py")}
    for path in (clone / "brgpu").rglob("*.*"):
        if "__pycache__" not in path.parts:
            expected.add(path.relative_to(clone).as_posix())
    assert held == expected
    assert kernel_found_in(tmp_path / "site") == (tmp_path / "site/brgpu/kernels/chi2.py").resolve()


def test_the_checkout_does_not_shadow_the_hub_package_kernels():
    assert not (ROOT / "kernels/__init__.py").exists()
