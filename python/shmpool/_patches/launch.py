"""The patches that speed up the start of workers."""

from .patch import Patch

PATCHES: tuple[Patch, ...] = ()
