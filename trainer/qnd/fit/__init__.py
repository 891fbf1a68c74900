"""`python -m qnd.fit train.py` runs an ordinary Keras script as one task of a job."""

from qnd.fit.sharding import own_share

__all__ = ["own_share"]
