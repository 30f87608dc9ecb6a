"""What other hosts plug into: TensorFlow, PyTorch, JAX, Hugging Face, Dask and fsspec.

Each is imported on first use, and none needs the others installed.
"""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

__all__ = ["dask", "fsspec", "huggingface", "jax", "tensorflow", "torch"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
