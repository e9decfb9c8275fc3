"""What each argument and result of an op runs over. An op's annotations declare it: see `op`."""

import enum
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

from jaxseq._base.jaxprs.callables import TracedFunction
from jaxseq._core.ragged import Ragged

T = TypeVar("T")


class Role(enum.Enum):
    BATCH = "Ragged"
    SLOTS = "PerSlot"
    SEQUENCES = "PerSequence"
    SHARED = "Shared"
    RESIZED = "Resized"
    ROWS = "Rows"
    INDICES = "Indices"
    PADDED = "Padded"
    FUNCTION = "SlotFunction"
    SIZE = "Size"
    COUNT = "Count"


PerSlot: TypeAlias = Annotated[T, Role.SLOTS]
"""`[N, ...]` arrays. An argument goes with the batch before it, and a result with the first."""
PerSequence: TypeAlias = Annotated[T, Role.SEQUENCES]
"""`[B, ...]` arrays. A caller may pass a scalar, and beside nested batches a `Ragged`."""
Shared: TypeAlias = Annotated[T, Role.SHARED]
"""Neither, as weights are. It passes as it is."""
Resized: TypeAlias = Annotated[T, Role.RESIZED]
"""A result: flat batches that hold the same sequences, with other lengths."""

# For the ops that change which sequences there are. They see, and must handle, every level.
Rows: TypeAlias = Annotated[T, Role.ROWS]
"""Arrays and whole batches, whose leading axis has a size of its own."""
Indices: TypeAlias = Annotated[T, Role.INDICES]
"""`Rows` that are padded with -1."""
Padded: TypeAlias = Annotated[T, Role.PADDED]
"""`[B, T, ...]` arrays."""

SlotFunction: TypeAlias = Annotated[TracedFunction, Role.FUNCTION]
"""A user's function of `[N, ...]` arrays."""
Size: TypeAlias = Annotated[T, Role.SIZE]
"""An option that sets a size of the result, and so is padded."""
Count: TypeAlias = Annotated[T, Role.COUNT]
"""An option with a true size, such as B. In a padded call it is a traced scalar."""

_OPTIONS = {Role.SIZE, Role.COUNT}
_ARGUMENTS = {*Role} - {*_OPTIONS, Role.RESIZED}
_RESULTS = {Role.SLOTS, Role.SEQUENCES, Role.SHARED, Role.RESIZED, Role.ROWS}


class Signature(NamedTuple):
    arguments: dict[str, Role]
    options: dict[str, Role]
    """Those of the keywords that are more than static."""
    results: tuple[Role, ...]
    returns_tuple: bool
    first: int | None
    """The index of the first batch among the arguments."""

    def first_batch(self, operands: Sequence[Any]) -> Any:
        return None if self.first is None else operands[self.first]


def _role(annotation: Any) -> Any:
    return Role.BATCH if annotation is Ragged else getattr(annotation, "__metadata__", [None])[0]


def declared(kernel: Callable[..., Any]) -> Signature:
    """Raises unless the annotations of `kernel` give a role to each argument and result."""
    hints = typing.get_type_hints(kernel, include_extras=True)

    def checked(annotation: Any, what: str, allowed: set[Role]) -> Role:
        role: Role = _role(annotation)
        if role not in allowed:
            choices = ", ".join(x.value for x in Role if x in allowed)
            raise TypeError(
                f"{kernel.__name__} does not declare what {what} runs over. Annotate it as one of "
                f"{choices}. A static option is keyword-only."
            )
        return role

    arguments, options = {}, {}
    for name, parameter in inspect.signature(kernel).parameters.items():
        if parameter.kind is not parameter.KEYWORD_ONLY:
            arguments[name] = checked(hints.get(name), f"its argument {name}", _ARGUMENTS)
        elif (role := _role(hints.get(name))) in _OPTIONS:
            options[name] = role
    returns_tuple = typing.get_origin(hints.get("return")) is tuple
    returned = typing.get_args(hints["return"]) if returns_tuple else [hints.get("return")]
    results = tuple(checked(x, "its result", _RESULTS) for x in returned)
    used = {*arguments.values(), *results}
    if used & {Role.SLOTS, Role.SEQUENCES, Role.RESIZED} and Role.BATCH not in used:
        raise TypeError(f"{kernel.__name__} has slots or sequences, but no Ragged argument.")
    first = list(arguments.values()).index(Role.BATCH) if Role.BATCH in used else None
    return Signature(arguments, options, results, returns_tuple, first)
