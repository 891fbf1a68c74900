"""Train a TensorFlow model on many machines."""

from qnd import exits, logs
from qnd.commands import def_run
from qnd.config import RunConfig
from qnd.estimator import Estimator
from qnd.flags import FLAGS, FlagAdder, add_flag, add_required_flag
from qnd.spec import EstimatorSpec, ModeKeys

__all__ = [
    "FLAGS",
    "Estimator",
    "EstimatorSpec",
    "FlagAdder",
    "ModeKeys",
    "RunConfig",
    "add_flag",
    "add_required_flag",
    "def_run",
]

logs.silence_tensorflow()
exits.cover_start_up()
