apiVersion: kubeflow.org/v1
kind: TFJob
metadata: {name: full}
spec:
  successPolicy: AllWorkers
  enableDynamicWorker: true
  runPolicy:
    backoffLimit: 3
    managedBy: example.com/queue
    schedulingPolicy: {queue: research, minAvailable: 2}
  tfReplicaSpecs:
    MASTER: &plain
      restartPolicy: ExitCode
      template:
        spec:
          containers: [{name: tensorflow, image: "trainer:1", command: [train]}]
    ps: {<<: *plain, replicas: 2}
    Evaluator: {<<: *plain, replicas: 2}
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - {name: proxy, image: "proxy:1"}
            - name: tensorflow
              image: trainer-gpu:1
              command: [train]
              args: [--fast]
              ports: [{name: tfjob-port, containerPort: 3333}]
              resources: {limits: {nvidia.com/gpu: "2", cpu: 4}}
---
apiVersion: kubeflow.org/v1
kind: TFJob
metadata: {name: 1.old}
spec:
  cleanPodPolicy: All
  tfReplicaSpecs:
    Worker:
      template:
        spec:
          containers: [{name: tensorflow, image: "trainer:1"}]
