"""The patches that watch the processes of a Pool."""

from .patch import Patch

PATCHES: tuple[Patch, ...] = ()
