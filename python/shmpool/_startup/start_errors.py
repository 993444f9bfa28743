"""The cures for the usual failures of a worker that is not a fork."""

import re

_GUARD = (
    "A worker that starts by spawn or by forkserver, which is the default since Python 3.14,"
    " imports the main script again. So put the script's own work under"
    " `if __name__ == \"__main__\":`, or pass multiprocessing_context='fork' to the loader."
)
SERVER_ENDED = (
    "shmpool: the fork server ended before it could start a loader's worker. It may have said why"
    f" on stderr, above. The usual cause is a script with no main guard. {_GUARD}"
)
_MISSING_FROM_MAIN = re.compile(
    r"Can't get attribute '([\w.]+)' on <module '__(?:mp_)?main__'"
    r"|module '__(?:mp_)?main__' has no attribute '(\w+)'"
)


def cure(explanation: str, has_imported_main: bool) -> str:
    """What to add to the explanation of a worker that an exception has ended, if anything."""
    if not has_imported_main:
        return f"\nIt never got past importing the main script, which may lack a guard. {_GUARD}"
    if (found := _MISSING_FROM_MAIN.search(explanation)) is None:
        return ""
    return (
        f"\nThe worker cannot import {found[1] or found[2]}, which was defined in a notebook,"
        " by python -c or under the script's main guard. Move it to the top level of a module, or"
        " pass multiprocessing_context='fork' to the loader."
    )
