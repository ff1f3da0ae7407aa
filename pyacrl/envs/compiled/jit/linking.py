"""Turns a function into machine code that others call by its address."""

import ctypes
import itertools
import re
from typing import Any

from pyacrl.envs.compiled.jit.pipeline import Whole
from pyacrl.envs.compiled.jit.toolkit import Function, compiler_lock, intrinsic, ir, llvm, numba

# Numba's count atomically, which takes half of a step's time. An env's arrays are its own, and one
# thread runs it at a time. The count is the first word of an array's owner, if it has one.
# Owners are made here too, with malloc, since LLVM can then leave out a temporary array altogether.
# One holds its count, a destructor and its argument, the data and its size, and an allocator.
_COUNTING = """
declare void @NRT_MemInfo_call_dtor(ptr)
declare noalias ptr @malloc(i64)
declare void @free(ptr)
@pyacrl_allocator = external constant [4 x ptr]
define ptr @pyacrl_allocate(i64 %size, i32 %alignment) alwaysinline {
  %whole = add i64 %size, 48
  %owner = call ptr @malloc(i64 %whole)
  %has_failed = icmp eq ptr %owner, null
  br i1 %has_failed, label %done, label %fill
fill:
  %data = getelementptr i8, ptr %owner, i64 48
  %a = insertvalue {i64, ptr, ptr, ptr, i64, ptr}
       {i64 1, ptr null, ptr null, ptr null, i64 0, ptr @pyacrl_allocator}, ptr %data, 3
  %b = insertvalue {i64, ptr, ptr, ptr, i64, ptr} %a, i64 %size, 4
  store {i64, ptr, ptr, ptr, i64, ptr} %b, ptr %owner
  br label %done
done:
  ret ptr %owner
}
define void @pyacrl_incref(ptr %owner) alwaysinline {
  %is_unowned = icmp eq ptr %owner, null
  br i1 %is_unowned, label %done, label %count
count:
  %old = load i64, ptr %owner
  %new = add i64 %old, 1
  store i64 %new, ptr %owner
  br label %done
done:
  ret void
}
define void @pyacrl_decref(ptr %owner) alwaysinline {
  %is_unowned = icmp eq ptr %owner, null
  br i1 %is_unowned, label %done, label %count
count:
  %old = load i64, ptr %owner
  %new = sub i64 %old, 1
  store i64 %new, ptr %owner
  %is_last = icmp eq i64 %new, 0
  br i1 %is_last, label %last, label %done
last:
  %at = getelementptr ptr, ptr %owner, i64 5
  %allocator = load ptr, ptr %at
  %is_ours = icmp eq ptr %allocator, @pyacrl_allocator
  br i1 %is_ours, label %ours, label %theirs
ours:
  call void @free(ptr %owner)
  br label %done
theirs:
  call void @NRT_MemInfo_call_dtor(ptr %owner)
  br label %done
done:
  ret void
}
"""
_numbers = itertools.count()
# Numba's malloc, realloc, free and their context, for when its own code frees one of our owners.
_ALLOCATOR = (ctypes.c_void_p * 4)(0, 0, ctypes.cast(ctypes.CDLL(None).free, ctypes.c_void_p), 0)
llvm.add_symbol("pyacrl_allocator", ctypes.addressof(_ALLOCATOR))


class Separate:
    """Linked in as usual, it would be optimised over again by each of its callers."""

    def __init__(self, function: Function, *takes: Any) -> None:
        options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "boundscheck": True}
        self._dispatcher = numba.njit([takes], pipeline_class=Whole, **options)(function)
        (compiled,) = self._dispatcher.overloads.values()
        self.signature = signature = compiled.signature
        with compiler_lock:
            self._library, self._address = _with_plain_counts(compiled)

        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            status, result = self.attempt(context, builder, args)
            with builder.if_then(status.is_error, likely=False):
                context.call_conv.return_status_propagate(builder, status)
            return result

        typers = (lambda _, a: (signature, generate)), (lambda _, a, b: (signature, generate))
        self.call = intrinsic(typers[len(takes) - 1])

    def attempt(self, context: Any, builder: Any, args: Any) -> tuple[Any, Any]:
        """Gives Numba's status and the result."""
        types = self.signature.return_type, self.signature.args
        pointer = context.call_conv.get_function_type(*types).as_pointer()
        function = builder.inttoptr(ir.IntType(64)(self._address), pointer)
        status, result = context.call_conv.call_function(builder, function, *types, args)
        return status, result


def _with_plain_counts(compiled: Any) -> tuple[Any, int]:
    """A private copy of the code, and its address. The process's other Numba code is untouched."""
    text = re.sub(
        r"(call [^@\n]*)@NRT_(in|de)cref\(", r"\1@pyacrl_\2cref(", compiled.library.get_llvm_str()
    )
    text = re.sub(r"(call [^@\n]*)@NRT_MemInfo_alloc_aligned\(", r"\1@pyacrl_allocate(", text)
    text += "\ndeclare void @pyacrl_incref(ptr)\ndeclare void @pyacrl_decref(ptr)\n"
    text += "declare ptr @pyacrl_allocate(i64, i32)\n"
    module, counting = llvm.parse_assembly(text), llvm.parse_assembly(_COUNTING)
    counting.triple, counting.data_layout = module.triple, module.data_layout
    module.link_in(counting)
    for each in module.functions:
        if not each.is_declaration:
            each.linkage = "internal"
    entry = module.get_function(compiled.fndesc.llvm_func_name)
    entry.linkage = "external"
    entry.name = name = f"pyacrl_env_function_{next(_numbers)}"
    library = compiled.target_context.codegen().create_library(name)
    library.add_llvm_module(module)
    return library, library.get_pointer_to_function(name)
