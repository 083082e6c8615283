run: {{ dag_run.conf.run | shell_code }}
{% if dag_run.conf.get("workdir") %}
workdir: {{ dag_run.conf.workdir }}
{% endif %}
num_nodes: {{ dag_run.conf.get("nodes", 1) }}
resources:
  image_id: busybox:1.37
{% if dag_run.conf.get("gpus") %}
  accelerators: {{ dag_run.conf.gpus }}
{% endif %}
{% if dag_run.conf.get("small") %}
  cpus: 10m+
  memory: 0.1+
{% endif %}
