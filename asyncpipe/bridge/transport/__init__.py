"""Moves values between processes: pickles, mapped files, shared memory and sockets."""
