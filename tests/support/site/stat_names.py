"""Shortens the names of metrics.

With metrics on, Airflow's scheduler fails on a DAG whose id makes a metric's name too long.
"""


def shortened(name):
    return name[:250]
