import shutil
import sysconfig
from pathlib import Path

import pytest

from support import after, python, run


@pytest.fixture
def there(tmp_path):
    """Runs the Python of a new environment, which borrows this one's torch but not its shmpool."""
    python("-m", "venv", tmp_path / "env")
    (borrowed := tmp_path / "borrowed").mkdir()
    for entry in Path(sysconfig.get_path("platlib")).iterdir():
        if "shmpool" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    [site] = tmp_path.glob("env/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(str(borrowed))

    def run_there(*arguments, **variables):
        options = {"env": {"SHMPOOL": "1"} | variables, "timeout": 600}
        within = [shutil.which("bash"), *after(f"cd {tmp_path}")[1:]]
        return run(tmp_path / "env/bin/python", *arguments, within=within, **options)

    return run_there
