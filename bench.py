"""`accelerate launch bench.py [OPTIONS]` is `cfbcnn bench [OPTIONS]`, on one device or many."""

import sys

from cfbcnn_cli import run_process

if __name__ == "__main__":
    run_process(["bench", *sys.argv[1:]])
