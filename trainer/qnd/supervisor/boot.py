"""The fork server's main file. It runs by its path, since `-m` would import `qnd`."""

import os
import socket
import sys
import types

if __name__ == "__main__":
    # A bare stand-in for the package. Each program imports the real one itself, or never does.
    package = sys.modules["qnd"] = types.ModuleType("qnd")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    if not sys.flags.safe_path:
        del sys.path[0]
    from qnd.supervisor import fork_server, run_python
    from qnd.supervisor.preload import PreloadedLibraries

    for name in [name for name in sys.modules if name.partition(".")[0] == "qnd"]:
        del sys.modules[name]
    libraries = PreloadedLibraries()
    # Only a child gets a request, and runs it from here so that it ends as any Python does.
    if request := fork_server.serve(socket.socket(fileno=int(sys.argv[1]))):
        run_python.run(request, libraries)
    else:
        os._exit(0)
