from pathlib import Path

import pytest
from pydantic import ValidationError

from bad_jobs import BAD_NAMES, BAD_SPECS
from qnd_api import crd
from qnd_api.quantities import parse_quantity
from world import make_job

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("path", crd.PATHS, ids=str)
def test_the_crd_is_not_stale(path):
    assert (ROOT / path).read_text() == crd.render(), "run `python -m qnd_api.crd`"


@pytest.mark.parametrize(("spec", "word"), BAD_SPECS)
def test_a_bad_spec_is_refused_by_name(spec, word):
    with pytest.raises(ValidationError) as refusal:
        make_job(**spec)
    problem = refusal.value.errors()[0]
    assert word in ".".join(map(str, problem["loc"])) + problem["msg"]


@pytest.mark.parametrize("name", BAD_NAMES)
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValidationError, match=r"metadata\.name"):
        make_job(name)


def test_the_revision_of_a_stored_job_never_changes():
    """If it did, an upgrade of the operator would restart every running job."""
    job = make_job(
        args=["-v"],
        env=[{"name": "A", "value": "1"}],
        data=[{"claimName": "a", "mountPath": "/data"}],
        worker={"replicas": 2, "gpus": 1, "resources": {"requests": {"cpu": 0.5}}},
        template={"spec": {"containers": [{"name": "trainer", "tty": True}]}},
    )
    assert job.spec.revision == "b7c627f0e4021d24"


@pytest.mark.parametrize(
    ("quantity", "value"), [("500m", 0.5), (0.5, 0.5), ("2Ki", 2048), ("1k", 1000), ("1e3", 1000)]
)
def test_quantities(quantity, value):
    assert parse_quantity(quantity) == value
