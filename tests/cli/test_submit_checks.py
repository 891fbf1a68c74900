"""`submit` with no YAML and no surprise: its options, its packages, and what it warns of."""

import tomllib
from datetime import timedelta
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import qnd_client
from packages import write_notebook
from qnd_api.launch import user_template
from qnd_api.spec import JobSpec
from qnd_api.tasks import Role
from qnd_client.cluster.installation import Installation
from qnd_client.submission import job_builder, missing_imports, node_choice, preflight, provenance
from qnd_client.submission.request import ClusterRequest

PRODUCT, GKE = "nvidia.com/gpu.product", "cloud.google.com/gke-accelerator"


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)

    def write_files(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)

    write_files({"a.py": ""})
    return write_files


def spec_of(target="a.py", **options):
    return qnd_client.dry_run(target, fit=True, **options)[-1]["spec"]


@pytest.fixture
def warnings(capsys):
    def of(*target, **options):
        spec_of(*target, **options)
        return capsys.readouterr().err.splitlines()

    return of


def test_options_take_the_place_of_a_template():
    spec = spec_of(node_selector=["a=1,b.c/d=x", "e="], time_limit="1d1.5h", output_size="50Gi")

    assert spec["template"] == {"spec": {"nodeSelector": {"a": "1", "b.c/d": "x", "e": ""}}}
    assert spec["runPolicy"] == {"activeDeadlineSeconds": 86400 + 5400}
    assert spec["output"] == {"storage": "50Gi"}
    in_python = spec_of(node_selector={"a": 1}, time_limit=timedelta(minutes=2))
    assert in_python["template"]["spec"]["nodeSelector"] == {"a": "1"}
    assert in_python["runPolicy"] == {"activeDeadlineSeconds": 120}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_limit": 90}, "give each number a unit"),
        ({"time_limit": "1:30:00"}, "give each number a unit"),
        ({"time_limit": "soon"}, "not a time such as"),
        ({"time_limit": "0s"}, "between a second"),
        ({"output_size": "50"}, "is 50 bytes"),
        ({"output_size": "50GB"}, "not a quantity"),
        ({"output_size": "5Gi", "output": "s3://a/b"}, "the output goes elsewhere"),
        ({"node_selector": "spot"}, "expected LABEL=VALUE"),
        ({"node_selector": ["a=1", "a=2"]}, "two values"),
        ({"gpu_type": "A100:8"}, "expected one type"),
        ({"gpu_type": "t4", "gpus": 0}, "needs a GPU"),
        ({"requirements": "a.py", "no_requirements": True}, "not both"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(qnd_client.Error, match=message):
        spec_of(**options)


def node(labels):
    return {"metadata": {"labels": labels}}


def admits(spec, labels, role=Role.WORKER):
    """As the scheduler reads a required affinity."""
    affinity = user_template(JobSpec.model_validate(spec), role)["spec"]["affinity"]
    (required,) = affinity["nodeAffinity"].values()
    return any(
        all(labels.get(each["key"]) in each["values"] for each in term["matchExpressions"])
        for term in required["nodeSelectorTerms"]
    )


@pytest.mark.parametrize(
    ("typed", "labels", "is_seen", "fits"),
    [
        ("T4", {GKE: "nvidia-tesla-t4"}, False, True),
        ("nvidia-l4", {GKE: "nvidia-l4"}, False, True),
        ("t4", {PRODUCT: "Tesla-T4"}, False, True),
        ("A10G", {"karpenter.k8s.aws/instance-gpu-name": "a10g"}, False, True),
        ("a100", {PRODUCT: "NVIDIA-A100-SXM4-40GB"}, True, True),
        ("A100 80GB", {PRODUCT: "NVIDIA-A100-SXM4-80GB"}, True, True),
        ("a100-80gb", {PRODUCT: "NVIDIA-A100-SXM4-40GB"}, True, False),
        ("a100", {PRODUCT: "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"}, True, False),
        ("a10", {PRODUCT: "NVIDIA-A100-SXM4-40GB"}, True, False),
        ("l4", {}, True, False),
    ],
)
def test_a_gpu_type_finds_its_nodes_in_any_spelling(typed, labels, is_seen, fits):
    spec = spec_of(gpu_type=typed)
    if is_seen:
        spec = node_choice.with_gpu_type(spec, typed, [node(labels)])

    assert (spec["master"]["gpus"], spec["worker"]["gpus"]) == (1, 1)
    assert admits(spec, labels) == admits(spec, labels, Role.MASTER) == fits
    said = list(node_choice.lacking_nodes(JobSpec.model_validate(spec), typed, [node(labels)]))
    assert len(said) == (not fits)
    assert all(value in text for text in said for value in labels.values())


def test_a_gpu_type_narrows_a_templates_affinity_and_replaces_an_earlier_type(write):
    term = "{matchExpressions: [{key: zone, operator: In, values: [a]}]}"
    required = f"requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{term}]}}"
    write({"pod.yaml": f"spec: {{affinity: {{nodeAffinity: {{{required}}}}}}}"})

    spec = node_choice.with_gpu_type(spec_of(template="pod.yaml", gpu_type="t4", gpus=2), "l4")

    assert spec["master"]["gpus"] == 2
    assert admits(spec, {"zone": "a", GKE: "nvidia-l4"})
    assert not admits(spec, {"zone": "b", GKE: "nvidia-l4"})
    assert not admits(spec, {"zone": "a", GKE: "nvidia-tesla-t4"})


def test_a_label_that_no_node_has_is_named_beside_those_that_there_are():
    spec = JobSpec.model_validate(spec_of(node_selector="pool=spto"))

    (text,) = node_choice.lacking_nodes(spec, None, [node({"pool": "spot"}), node({})])

    assert "no node has pool=spto (there are: pool=spot)" in text
    assert not list(node_choice.lacking_nodes(spec, None, [node({"pool": "spto"})]))


WHOLE = ["-r", "requirements.txt"]


@pytest.mark.parametrize(
    ("text", "options", "pip"),
    [
        ("tqdm", {}, WHOLE),
        ("tqdm\r\n".encode("utf-16"), {}, WHOLE),
        ("# ours\rtqdm\r", {}, WHOLE),
        ("# none yet\n", {}, None),
        ("tensorflow==2.15\nKeras==2.15", {}, None),
        ("tensorflow-datasets", {}, WHOLE),
        (
            "--index-url=http://a/b # ours\ntensorflow==2.15\n-r more/b.txt\n-e .",
            {},
            ["--index-url", "http://a/b", "six==1; os_name == 'posix'", "-c", "more/c", "-e", "."],
        ),
        ("tensorflow==2.15", {"requirements": "requirements.txt"}, WHOLE),
        ("tqdm", {"requirements": "more/b.txt"}, ["-r", "more/b.txt"]),
        ("tqdm", {"no_requirements": True}, None),
        ("-r ../lost.txt", {"no_requirements": True}, None),
        ("tqdm", {"image": "own"}, None),
    ],
)
def test_the_requirements_beside_the_script_are_installed(write, text, options, pip):
    more = "six==1; os_name == 'posix' \\\n  --hash=sha256:00\n-c c\n-r b.txt"
    write({"requirements.txt": text, "more/b.txt": more})

    assert spec_of(**options).get("pip") == pip


def test_requirements_are_shipped_though_ignored_and_a_pin_that_is_left_out_is_named(write):
    write({"requirements.txt": "-r b.txt\ntensorflow==2.15", "b.txt": "six", ".gitignore": "*.txt"})

    submission = job_builder.build(ClusterRequest("a.py", fit=True), model=None)

    assert set(map(str, submission.needed_files)) == {"a.py", "requirements.txt", "b.txt"}
    assert "leaves out tensorflow==2.15" in submission.warnings[0]


@pytest.mark.parametrize(
    ("first", "pip"),
    [({"requirements": "b.txt"}, ["-r", "b.txt"]), ({"no_requirements": True}, None), ({}, WHOLE)],
)
def test_a_job_that_replaces_another_keeps_its_choice_of_requirements(write, first, pip):
    write({"requirements.txt": "six", "b.txt": "tqdm"})
    old = job_builder.build(ClusterRequest("a.py", **first), model=None)
    provenance.stamp(old)

    earlier = job_builder.manifest_of(old.jobs[0])
    new = job_builder.build(ClusterRequest("a.py"), model=None, earlier=lambda _: earlier)

    assert (new.jobs[0].spec.pip or None) == pip


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"a.py": "import os\nfrom sklearn.svm import SVC"}, "a.py, line 2 imports sklearn, which"),
        ({"a.py": "import lib.b", "lib/b.py": "import cv2"}, "lib/b.py, line 1 imports cv2"),
        ({"a.py": "import _pytest"}, "add pytest to requirements.txt"),
        ({"a.py": "import b", "b.py": "", ".gitignore": "b.py"}, "b, which is not shipped"),
        ({"a.py": "import cv2", "requirements.txt": "pytest"}, "unless a requirement brings it"),
        ({"a.py": "import cv2, my_lib", "requirements.txt": "My.Lib>=1"}, "imports cv2"),
        # What the image has.
        ({"a.py": "import keras, PIL.Image, pandas, qnd, yaml, distutils, __main__"}, None),
        # Optional imports.
        ({"a.py": "try:\n  import cv2\nexcept ImportError:\n  pass"}, None),
        ({"a.py": "if TYPE_CHECKING:\n  import cv2\nwith suppress(Exception):\n  import z"}, None),
        ({"a.py": "def plot():\n  import b", "b.py": "import seaborn"}, None),
        # Modules that are shipped, made or looked for elsewhere.
        ({"a.py": "import b, c, d", "b/x.py": "", "src/c.py": "", "d.abi3.so": ""}, None),
        ({"a.py": "sys.path.append(folder)\nimport b"}, None),
        ({"a.py": "os.system('pip install b')\nimport b"}, None),
        ({"a.py": "open('b.py', 'w').write(text)\nimport b"}, None),
        # Requirements under another name, which this Python has or lacks, and what they need.
        ({"a.py": "import _pytest, iniconfig", "requirements.txt": "pytest"}, None),
        ({"a.py": "import cv2", "requirements.txt": "opencv-python"}, None),
        ({"a.py": "import cv2", "requirements.txt": "-e ."}, None),
        ({"a.py": "import cv2", "requirements.txt": "./cv.whl"}, None),
        ({"a.py": "not python"}, None),
    ],
)
def test_an_import_that_the_image_lacks_is_named(write, warnings, files, said):
    write(files)

    assert [said in line for line in warnings()] == ([True] if said else [])


@pytest.mark.parametrize(
    "options", [{"image": "own"}, {"env": {"PYTHONPATH": "/data"}}, {"skip_checks": True}]
)
def test_nothing_is_said_of_imports_where_qnd_cannot_see(write, warnings, options):
    write({"a.py": "import cv2"})

    assert warnings(**options) == []


@pytest.mark.parametrize(("image", "count"), [("a/qnd-trainer:1", 1), ("a/our-trainer:1", 0)])
def test_an_operators_own_default_image_cannot_be_seen_into(write, image, count):
    write({"a.py": "import cv2"})
    pod = {"containers": [{"args": [f"--trainer-image={image}"]}]}
    installation = Installation([{"spec": {"template": {"spec": pod}}}])

    submission = job_builder.build(ClusterRequest("a.py"), model=None)

    assert len(list(preflight.check_program(submission, installation))) == count


def test_a_notebooks_cells_are_read_too(warnings):
    cells = ["%pip install my-lib", "%%writefile b.py\nx = 1", "\nimport b, my_lib\nimport cv2"]
    write_notebook(Path("n.ipynb"), *cells, "pd.read_csv('/content/drive/a.csv')")

    path, module = warnings("n.ipynb")

    assert "n.ipynb, cell 4, line 1 names /content/drive/a.csv" in path
    assert "n.ipynb, cell 3, line 3 imports cv2" in module


def test_the_list_of_the_images_modules_is_true():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    listed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["trainer"])
    names, _ = missing_imports.required_by(x for x in listed if not x.marker or x.marker.evaluate())
    ours = {"qnd", "qnd_api", "qnd_cli", "qnd_client", "qnd_operator", "pip"}

    modules = {x for x in missing_imports.modules_of(names) | ours if not x.startswith("_")}

    lacking = modules - set(missing_imports.IMAGE_MODULES.read_text().split())
    assert not lacking, f"add to {missing_imports.IMAGE_MODULES}: {' '.join(sorted(lacking))}"


@pytest.mark.parametrize(
    ("source", "options", "said"),
    [
        ("\nload('HERE/rows.csv')", {}, "a.py, line 2 names HERE/rows.csv, which the pods"),
        ("glob('HERE/*.csv')", {}, "names HERE/*.csv"),
        ("load(f'HERE/{name}')", {}, "mount it with --data"),
        ("load('HERE/project/a.py')", {}, "so write a.py"),
        ("load('/Users/ann/rows.csv')", {}, "names /Users/ann/rows.csv"),
        (r"load(r'C:\data\rows.csv')", {}, "names C:"),
        ("", {"args": ["--rows=HERE/rows.csv"]}, "an argument names HERE/rows.csv"),
        ("", {"env": ["ROWS=HERE"]}, "the variable ROWS names HERE"),
        ("load('HERE')", {"image": "own"}, "unless the image does"),
        ("load('HERE/rows.csv')", {"data": ["rows:HERE"]}, None),
        ("add_argument('--rows', default='HERE')", {"args": ["--rows", "/data"]}, None),
        ("ROWS = 'HERE'\nload(ROWS)", {"set": ["ROWS=/data"]}, None),
        ("ROWS = 'a'\nload(ROWS)", {"set": ["ROWS=HERE"]}, "the value of ROWS names HERE"),
        ("os.environ.get('ROWS', 'HERE')", {"env": ["ROWS=/data"]}, None),
        ("'''HERE'''\nurl + 'HERE', f'{url}HERE'", {}, None),
        ("'/', '/tmp', '/tmp/*', '/dev/null', '/api/v1', '/output/a', '~/.keras', '/%d'", {}, None),
    ],
)
def test_a_path_that_the_pods_lack_is_named(write, warnings, tmp_path, source, options, said):
    def here(text):
        return text.replace("HERE", str(tmp_path))

    write({"a.py": here(source), "../rows.csv": ""})
    options = {k: here(v) if isinstance(v, str) else [*map(here, v)] for k, v in options.items()}

    assert [here(said or "") in line for line in warnings(**options)] == ([True] if said else [])
