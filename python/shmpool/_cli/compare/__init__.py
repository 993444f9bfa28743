"""``shmpool compare``. What runs inside the compared command is in ``_shmpool_boot.compare``."""
