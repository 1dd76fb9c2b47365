"""Sends a job to its workers, with the variables and settings that it reads, each epoch."""
