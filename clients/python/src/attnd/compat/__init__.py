"""Stand-ins for flashinfer, flash_attn, flash_attn_interface and flash_mla, on attnd's kernels.

Run `python -m attnd.compat script.py`, or call `attnd.compat.install()` before importing them. They keep
each package's conventions. An argument that attnd cannot honour raises NotImplementedError.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

__all__ = ["PACKAGES", "install"]

# Each package's distribution, and the release whose interface the stand-in follows.
PACKAGES = {
    "flashinfer": ("flashinfer-python", "0.7.8"),
    "flash_attn": ("flash-attn", "2.8.4"),
    "flash_attn_interface": ("flash-attn-3", "3.0.0"),
    "flash_mla": ("flash-mla", "1.0.0"),
}

# Each module has the `__all__` of these modules here.
_MODULES = {
    "flashinfer": ["_flashinfer_attention", "_flashinfer_gemm"],
    "flashinfer.decode": ["_flashinfer_attention"],
    "flashinfer.prefill": ["_flashinfer_attention"],
    "flashinfer.mla": ["_flashinfer_attention"],
    "flashinfer.gemm": ["_flashinfer_gemm"],
    "flashinfer.profiler": ["_flashinfer_tools"],
    "flashinfer.testing": ["_flashinfer_tools"],
    "flashinfer.testing.utils": ["_flashinfer_tools"],
    "flash_attn": ["_flash_attn_2"],
    "flash_attn.flash_attn_interface": ["_flash_attn_2"],
    "flash_attn.bert_padding": ["_padding"],
    "flash_attn_interface": ["_flash_attn_3"],
    "flash_mla": ["_flash_mla", "_flash_mla_sparse"],
}


def _version(package: str) -> str:
    return f"{PACKAGES[package][1]}+attnd"


class _Distribution(importlib.metadata.Distribution):
    """transformers looks for a distribution as well as a module."""

    def __init__(self, package: str) -> None:
        metadata = f"Name: {PACKAGES[package][0]}\nVersion: {_version(package)}\n"
        self._texts = {"METADATA": metadata, "top_level.txt": package}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self.packages: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _MODULES or name.partition(".")[0] not in self.packages:
            return None
        return importlib.machinery.ModuleSpec(name, self, origin=__name__, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        def find(attribute: str) -> ModuleType:
            if f"{module.__name__}.{attribute}" in _MODULES:
                return importlib.import_module(f"{module.__name__}.{attribute}")
            raise AttributeError(f"attnd's stand-in for {module.__name__} has no {attribute}")

        for name in _MODULES[module.__name__]:
            source = importlib.import_module(f"{__name__}.{name}")
            vars(module).update({attribute: getattr(source, attribute) for attribute in source.__all__})
        vars(module).update(__getattr__=find, __version__=_version(module.__name__.partition(".")[0]))

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterable[importlib.metadata.Distribution]:
        wanted = context and context.name and context.name.lower().replace("_", "-")
        return [_Distribution(package) for package in self.packages if wanted in (None, PACKAGES[package][0])]


_finder = _Finder()


def install(*packages: str, replace: bool = False) -> list[str]:
    """Makes these packages, by default all four, import as attnd's stand-ins. Returns those that now do.

    One that is really installed is left alone, with a warning, unless `replace` is set.
    """
    if unknown := [package for package in packages if package not in PACKAGES]:
        raise ValueError(f"there is no stand-in for {unknown[0]}; use {', '.join(PACKAGES)}")
    wanted = [package for package in packages or PACKAGES if package not in _finder.packages]
    if replace and (imported := [package for package in wanted if package in sys.modules]):
        raise ImportError(f"the real {imported[0]} is already imported; call attnd.compat.install() first")
    for package in wanted:
        if replace or (package not in sys.modules and importlib.util.find_spec(package) is None):
            _finder.packages.add(package)
        else:
            advice = "pass --replace or replace=True to use attnd in its place"
            warnings.warn(f"{package} is installed, and stays in use; {advice}", stacklevel=2)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return sorted(_finder.packages)
