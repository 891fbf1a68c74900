"""How a job's tasks find each other, and what they exchange."""
