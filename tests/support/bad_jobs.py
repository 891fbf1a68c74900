"""Specs that the model and the API server must both refuse, and the word that names the cause."""

BAD_SPECS = [
    ({"command": None}, "command"),
    ({"command": "python train.py"}, "command"),
    ({"args": [5000]}, "args"),
    ({"workers": {"replicas": 2}}, "workers"),
    ({"worker": {"replicas": -1}}, "worker.replicas"),
    ({"worker": {"replicas": "2"}}, "worker.replicas"),
    ({"master": {"replicas": 2}}, "master.replicas"),
    ({"master": {"replicas": 0}}, "worker.replicas"),
    ({"worker": {"replicas": 400}, "ps": {"replicas": 100}}, "replicas"),
    ({"master": {"resources": {"limits": {"memory": "4GB"}}}}, "memory"),
    ({"env": [{"name": "A", "value": "1", "valueFrom": {}}]}, "valueFrom"),
    ({"data": [{"claimName": "a", "mountPath": "data"}]}, "mountPath"),
    ({"data": [{"claimName": "a", "mountPath": "/output"}]}, "mountPath"),
    ({"data": [{"claimName": c, "mountPath": "/data"} for c in "ab"]}, "mountPath"),
    ({"output": {"claimName": "a", "storage": "1Gi"}}, "output"),
    ({"output": {"subPath": "a"}}, "subPath"),
    ({"output": {"claimName": "a", "subPath": "b/../../c"}}, "subPath"),
    ({"output": {"url": "bucket/folder"}}, "output.url"),
    ({"output": {"ephemeral": True}, "evaluator": {"replicas": 1}}, "ephemeral"),
    ({"template": {"spec": {"containers": [{"image": "a"}]}}}, "name"),
    ({"runPolicy": {"restartPolicy": "Always"}}, "restartPolicy"),
    ({"scheduling": {"gang": "Kueue"}}, "queue"),
    ({"scheduling": {"queue": "a"}}, "queue"),
]
BAD_NAMES = ["1st", "a.b", "j" * 51]
