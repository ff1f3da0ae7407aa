"""torch.compile, for one agent's functions."""

import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """torch compiles a piece of code only so many times, and then runs it eagerly. So each agent
    compiles a piece of its own."""

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    own = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    return cast(Function, torch.compile(own))
