"""The adapter to Airflow: the only package that may use Airflow's undocumented modules and behaviour.

Each module says what it relies on, and why the public API is not enough. The tests in tests/airflow_contracts
check each of those assumptions against the installed Airflow. Run them first when you raise its version.
"""
