"""Spares Numba the work on functions that only ever run as a part of another.

An env takes some hundred small ones. As usual, each would be optimised and turned into machine
code, and then again within each of its callers.
"""

from types import SimpleNamespace
from typing import Any

from pyacrl import extras

_codegen = extras.require("numba.core.codegen", "jit")
_compiler = extras.require("numba.core.compiler", "jit")
_NO_ENGINE = SimpleNamespace(set_env=lambda *_: None)


class _Uncompiled(_codegen.JITCodeLibrary):  # type: ignore[misc,name-defined]
    @property
    def codegen(self) -> Any:
        return _NO_ENGINE if self._finalized else self._codegen

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Unoptimised(_Uncompiled):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout

    def _optimize_final_module(self) -> None:
        pass


class Whole(_compiler.Compiler):  # type: ignore[misc,name-defined]
    """Gives optimised LLVM code, with all that the function calls, and no machine code."""

    library: type = _Uncompiled

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class Part(Whole):
    library = _Unoptimised
