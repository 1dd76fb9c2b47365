"""`Pipeline`'s methods, a family a file. Each checks its arguments and makes a stage."""
