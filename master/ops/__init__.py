"""Each operation turns a call into a job for the runtime."""
