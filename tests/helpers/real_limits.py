"""Runs a function under the real memory limit that SHMPOOL_TEST_LIMITER sets up."""

import os
import shlex

from support import call

LIMITER = shlex.split(os.environ.get("SHMPOOL_TEST_LIMITER", ""))


def limited(function, *arguments, **options):
    out, err = call(function, *arguments, within=LIMITER, timeout=380, **options)
    print(out, err)
    return out, err
