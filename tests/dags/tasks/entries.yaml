run: {{ dag_run.conf.run | shell_code }}
