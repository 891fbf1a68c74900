"""The contract that the trainer, the operator and the command line share."""
