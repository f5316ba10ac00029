"""What `qserve inspect`, `eval` and `export` do, apart from the command line."""
