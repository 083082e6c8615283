"""This package does the work of the operators, sensors, triggers and hooks once they run.

Its code receives their arguments as frozen options, and never the operator itself.
"""
