import os
import subprocess
import sys

import pytest

NOTICE = "I0000 00:00:1.0 1 port.cc:153] oneDNN custom operations are on. You may see"


def stderr_of(program, folder, **env):
    clean = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=folder, env=clean | env, capture_output=True, text=True)


@pytest.mark.thorough
def test_tensorflow_loads_in_silence_with_onednn_on(tmp_path):
    program = (
        "import qnd, keras, sys\n"
        "from tensorflow.python.util import _pywrap_util_port as port\n"
        "print('oneDNN:', port.IsMklEnabled(), file=sys.stderr)"
    )

    done = stderr_of(program, tmp_path, TF_ENABLE_ONEDNN_OPTS="1")

    assert done.stderr == "oneDNN: True\n"


@pytest.mark.parametrize(
    ("env", "shown"), [({}, ["no AVX"]), ({"TF_CPP_MIN_LOG_LEVEL": "0"}, [NOTICE, "no AVX"])]
)
def test_the_last_words_of_a_library_that_dies_as_it_loads_are_shown(tmp_path, env, shown):
    words = f"{NOTICE}\nno AVX\n".encode()
    (tmp_path / "tensorflow.py").write_text(f"import os\nos.write(2, {words})\nos._exit(134)")

    done = stderr_of("import qnd, tensorflow", tmp_path, **env)

    assert (done.returncode, done.stderr.splitlines()) == (134, shown)
