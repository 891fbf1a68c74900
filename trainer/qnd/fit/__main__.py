import os
import sys

from qnd.fit.launcher import main

if "PYTHONHASHSEED" not in os.environ:
    # Or each task would go through a set of names, and number its classes, in another order.
    os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
main(sys.argv[1:])
