"""`python -m qnd.host COMMAND...` runs a task's trainer, and runs it anew after a fault."""

import sys

from qnd.supervisor.main_loop import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
