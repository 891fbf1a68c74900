# An ordinary Keras script on three tasks. DIR holds Fashion-MNIST's four *-ubyte.gz files:
#   qnd run manifests/examples/fashion-fit.yaml --data DIR:/data   as local processes
#   qnd push DIR fashion-mnist                                     as pods; on several nodes,
#   kubectl apply -f manifests/examples/fashion-fit.yaml           push with --shared
apiVersion: tfqnd.dev/v1
kind: TFQndJob
metadata:
  name: fashion-fit
spec:
  command: [python, -m, qnd.fit, examples/fashion_fit.py]
  args: [--data=/data]
  injectFlags: false
  data: [{claimName: fashion-mnist, mountPath: /data}]
  worker: {replicas: 2}
