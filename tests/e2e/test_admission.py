"""What the API server refuses by the CRD alone."""

import pytest

from bad_jobs import BAD_NAMES, BAD_SPECS
from cluster import ROOT, CommandError

pytestmark = pytest.mark.every_version


def test_a_bad_job_is_refused_with_the_fields_name(namespace):
    cases = [("bad", {"command": ["train"]} | spec, word) for spec, word in BAD_SPECS]
    cases += [(name, {"command": ["train"]}, "metadata.name") for name in BAD_NAMES]
    for name, spec, word in cases:
        job = {"apiVersion": "tfqnd.dev/v1", "kind": "TFQndJob", "metadata": {"name": name}}
        with pytest.raises(CommandError, match=word):
            namespace.apply(job | {"spec": spec})


def test_the_examples_are_accepted(namespace):
    examples = ROOT / "manifests" / "examples"
    accepted = namespace.kubectl("apply", "--dry-run=server", "--filename", examples)
    assert len(accepted.splitlines()) == len(list(examples.glob("*.yaml")))


def test_output_cannot_change_except_that_storage_grows(namespace):
    resources = {"requests": {"cpu": 0.5}}
    namespace.apply_job("fixed", command=["train"], suspend=True, master={"resources": resources})

    for output, why in [
        ({"storage": "9Gi"}, "storage cannot shrink"),
        ({"claimName": "other"}, "output cannot change"),
        ({"ephemeral": True}, "output cannot change"),
    ]:
        with pytest.raises(CommandError, match=why):
            namespace.patch("qnd", "fixed", {"spec": {"output": output}})
    with pytest.raises(CommandError, match="at most 500"):
        namespace.kubectl("scale", "qnd/fixed", "--replicas=500")
    namespace.patch("qnd", "fixed", {"spec": {"output": {"storage": "1Ti"}}})
    with pytest.raises(CommandError, match="storage cannot shrink"):
        namespace.patch("qnd", "fixed", {"spec": {"output": None}})
