"""The one layer over the Kubernetes API, for the command and the operator.

Objects stay plain JSON, so that fields which this release does not know survive. The official
client only reads kubeconfigs: its typed methods cost many times as much as a plain request.
"""
