"""The Kubernetes operator that turns TFQndJobs into pods."""
