import sys

from qnd.script.runner import main

main(sys.argv[1:])
