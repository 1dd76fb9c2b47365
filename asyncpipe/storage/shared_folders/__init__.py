"""Writes files safely in a folder that many processes and machines share."""
