"""The list of packages, which pyproject.toml cannot give: those in brgpu/, and kernels/.

The top-level kernels/ is installed as `brgpu.kernels`. It is named here because a search finds it
only through the link brgpu/kernels, which an sdist and a clone on Windows do not have.
"""

from setuptools import find_namespace_packages, setup

setup(packages=sorted({*find_namespace_packages(include=["brgpu*"]), "brgpu.kernels"}))
