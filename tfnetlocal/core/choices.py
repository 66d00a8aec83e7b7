"""Choices that several commands share. Typer lists and checks them."""

from typing import Literal, get_args

Effort = Literal["quick", "normal", "deep"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

Device = Literal["auto", "cpu", "gpu"]
Backend = Literal["tensorflow", "jax"]

SourceKind = Literal["classical", "quantum", "no-signalling"]
SOURCE_KINDS: tuple[SourceKind, ...] = get_args(SourceKind)
