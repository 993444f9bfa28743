"""Run the suite for a GPU, which needs only torch and shmpool. It takes the options of run.py."""

import sys

import run

if __name__ == "__main__":
    run.main(["--suites", "gpu", *sys.argv[1:]])
