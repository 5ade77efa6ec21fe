"""The plain data that calls give. Later versions may add fields at the end."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plugin:
    """A plugin that loaded."""

    name: str
    version: str
    path: str
    """`builtin:NAME` for one inside this package."""
    options: dict[str, str]
    """What each of its options does."""


@dataclass(frozen=True)
class OpInput:
    """One input of an op."""

    name: str
    optional: bool


@dataclass(frozen=True)
class OpAttr:
    """One attribute of an op."""

    name: str
    kind: str
    """`bool`, `int`, `float`, `ints`, `pair`, `text` or `dtype`."""
    required: bool
    default: bool | int | float | str | list[int] | None
    choices: list[str]
    """The only words that it takes, if there are such."""


@dataclass(frozen=True)
class Op:
    """The declaration of an op."""

    name: str
    meaning: str
    inputs: list[OpInput]
    attrs: list[OpAttr]


@dataclass(frozen=True)
class Support:
    """A device's answer about one node. It is true if the device takes the node."""

    refusal: str | None
    reduced_precision: bool

    def __bool__(self) -> bool:
        return self.refusal is None


@dataclass(frozen=True)
class PlannedNode:
    """Where one node runs, and why."""

    name: str
    op: str
    device: str
    reason: str
    refusals: dict[str, str]
    """The reason of each device that could not take it."""
    seconds: float | None
    """Its predicted time, if the devices were calibrated."""
    fusion: str
    """What the plugin calls the group that it runs in; it may be empty."""


@dataclass(frozen=True)
class PlannedCopy:
    """A tensor that moves to a device in each run."""

    tensor: str
    source: str
    target: str
    bytes: int
    shared: bool
    """Whether both devices use the same memory of the host, so that no bytes move."""


@dataclass(frozen=True)
class MemoryUse:
    """What a plan uses on one device, in bytes."""

    device: str
    weights: int
    imported: int
    """The part of `weights` that is used in place, in its array or file."""
    state: int
    working: int


@dataclass(frozen=True)
class Progress:
    """How far some work has come."""

    stage: str
    """`download` and `load` count bytes; `compile` steps; `prompt`, `reasoning`, `reply` tokens."""
    done: int
    total: int | None
    text: str
    """The file that is being downloaded, or the text that a token completes."""


@dataclass(frozen=True)
class Reply:
    """What a model wrote."""

    text: str
    reasoning: str
    """What it wrote on a channel for reasoning."""
    generated_ids: list[int]
    """The end token included."""
    stop: str
    """`end token`, `length limit`, `full context` or `interrupt`."""
    prefill_tps: float | None
    decode_tps: float | None


@dataclass(frozen=True)
class Step:
    """An update of a fine-tune."""

    loss: float
    lr: float
    tokens: int
    """Those of all shards, without padding."""
    holdout_loss: float | None
    """The held-out loss after it, if that was evaluated."""
