"""The subcommands of ``shmpool``."""
