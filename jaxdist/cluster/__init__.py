"""The processes of a job: starting them, keeping them agreed, and ending them together."""
