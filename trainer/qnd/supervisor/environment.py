"""Which variables are read as a process starts or imports its libraries, and so before a fork."""

import re
from collections.abc import Mapping

_OF_LIBRARIES = re.compile(
    r"(?!TF_CONFIG$)"
    r"(TF2?_|KERAS_|CUDA_|XLA_|AUTOGRAPH_|ONEDNN_|DNNL_|OMP_|KMP_|MKL_|OPENBLAS_|NPY_|NUMPY_"
    r"|NUMEXPR_|SCIPY_|JAX_|HDF5_|PROTOCOL_BUFFERS_|MPL(BACKEND|CONFIGDIR)$|HOME$)\w*"
)
# Setting these in a process that runs does nothing.
_OF_THE_PROCESS = re.compile(r"(PYTHON|LD_|MALLOC_|GLIBC_TUNABLES$|LANG$|LC_|TZ$)\w*")


def libraries_agree(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    return _pick(_OF_LIBRARIES, one) == _pick(_OF_LIBRARIES, other)


def processes_agree(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    is_alike = _pick(_OF_THE_PROCESS, one) == _pick(_OF_THE_PROCESS, other)
    return is_alike and libraries_agree(one, other)


def may_be_changed_by(source: str, environment: Mapping[str, str]) -> bool:
    """Whether a script's text names a variable of the libraries, other than to set it as it is."""
    known = _pick(_OF_LIBRARIES, environment)
    mentions = re.findall(r"""["'](\w+)["'](?:(?:\]\s*=|,)\s*["'](\w*)["'])?""", source)
    return any(
        _OF_LIBRARIES.fullmatch(name)
        and name != "HOME"
        and not (value and known.get(name) == value)
        for name, value in mentions
    )


def _pick(names: re.Pattern[str], environment: Mapping[str, str]) -> dict[str, str]:
    # Most of Keras' examples name the backend that it would take anyway.
    whole = {"KERAS_BACKEND": "tensorflow", **environment}
    return {name: value for name, value in whole.items() if names.fullmatch(name)}
