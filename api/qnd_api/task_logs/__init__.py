"""What a job's tasks have printed, as files in its output's `logs/`.

All that one pod or process prints is a stream, and a stream is cut into segments, each a file.
"""

FOLDER = "logs"
