"""Gives each triggerer its service's name as its host name, so that tests can see which one has a task."""

import os


def get():
    return os.environ["PGAPPNAME"]
