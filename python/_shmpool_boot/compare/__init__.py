"""The part of ``shmpool compare`` that runs inside the command's processes.

It lives outside the package, because a run on stock must not import shmpool.
"""
