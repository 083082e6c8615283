"""A triggerer's host name, by which tests tell which one has a task."""

import os


def get():
    return os.environ["PGAPPNAME"]
